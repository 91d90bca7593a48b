"""One planner for each family of operators: from a problem and a machine to phases and an explanation."""
