"""Measurements that are too slow, or too much about speed, to be tests."""
