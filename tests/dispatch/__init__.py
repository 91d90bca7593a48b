"""Planners, the runtime and the code cache."""
