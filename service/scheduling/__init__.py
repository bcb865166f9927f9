"""The scheduling cycle, and what each request does to a pool."""
