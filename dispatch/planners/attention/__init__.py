"""Planning attention."""
