"""The insides of quantized arrays and packs."""
