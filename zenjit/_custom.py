"""`post.custom`."""

custom = None
