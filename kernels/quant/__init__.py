"""Quantizing, dequantizing, and operators from codes to codes."""
