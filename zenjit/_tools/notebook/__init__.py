"""What a Jupyter notebook shows: `cards` for objects, and `progress` during a wait."""
