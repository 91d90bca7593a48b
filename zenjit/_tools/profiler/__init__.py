"""The profiler.

`source` turns a file into text, a reader (chosen in `load`) turns the text into a `model.Log`, `iterations` cuts the
log into passes, `report` sums one of them, and `tables` lays the sums out for `text`, `exports` and `workbook`.
"""
