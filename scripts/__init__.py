"""Tools for working on zenjit. Run them from the root, as `python -m scripts.NAME`."""
