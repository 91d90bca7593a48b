"""What a planner builds: operands, phases, and the table that a launch runs."""
