"""The state of a pool and the events that change it. No I/O, clock or torch."""
