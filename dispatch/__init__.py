"""Which kernel serves a call, and running it. Internal: nothing here is a stable interface."""
