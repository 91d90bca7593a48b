"""What surrounds the integer product in CCC: counting bits before it, and forming tallies and metrics after it."""
