"""What stands above the operators: the profiler, the command line, and display in notebooks."""
