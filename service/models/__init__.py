"""Loading, pinning and swapping the models that answer for each pool."""
