"""`tune`: timing a callable over a grid of its keywords and of options."""
