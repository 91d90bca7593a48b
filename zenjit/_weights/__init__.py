"""Weights on their way to a product.

`packs` builds one layout, `packed` and `filters` hold a weight's layouts, `cache` keeps those of plain arrays, and
`sides` hands any of them to a plan.
"""
