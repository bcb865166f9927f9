"""The cycle's fourth step: whether a task gets its machine now, or reserves it and waits."""
