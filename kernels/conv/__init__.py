"""Convolutions and pools over NHWC images."""
