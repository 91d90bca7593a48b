"""Operators that take each row whole."""
