"""Running programs: the thread pool, the code cache, and memory."""
