"""Everything that picks a machine for a task: the rules and the RAISE ensemble."""
