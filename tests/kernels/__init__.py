"""The kernel language and the generators."""
