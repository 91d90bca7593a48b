"""zenjit's speed against its peers. Run `pytest bench`; docs/benchmarking.md gives the method."""
