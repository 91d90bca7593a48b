"""Matrix products: how weights are packed and decoded, the tile loop, and the loops around it."""
