"""Planning products."""
