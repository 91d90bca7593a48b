"""What this machine offers, and the options that choose among it."""
