"""The soak suite: engines share nodes for an hour, while processes are killed and nodes lost."""
