"""Planning convolutions and pools."""
