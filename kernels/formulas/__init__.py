"""Elementwise formulas with reductions: their data, their operations, and the loops that run them."""
