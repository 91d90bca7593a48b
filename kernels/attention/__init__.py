"""Attention with an online softmax: queries meet the keys a block at a time, so no whole row of scores ever exists.

A *matrix* is one key head with the rows that read it: all the heads of its group for the first query, then for the
second, and so on. A masked key has the score -inf. `task.py` holds the loop that calls the rest.
"""
