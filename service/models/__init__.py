"""The registry of feature versions, and loading, pinning and swapping each pool's model."""
