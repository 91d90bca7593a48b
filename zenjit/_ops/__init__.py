"""The operators: each checks its arguments in a planning function, and runs through `_call.call`."""
