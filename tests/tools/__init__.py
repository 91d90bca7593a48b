"""The profiler, the command line, benchmarks, notebooks and the manual."""
