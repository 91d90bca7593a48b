"""What operators take: plain arrays, `QuantizedArray`, `PackedWeight`, and the cache of plain weights."""
