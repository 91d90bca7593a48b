"""Weights in files: `storage` defines the entries, and `container` the safetensors file that holds them."""
