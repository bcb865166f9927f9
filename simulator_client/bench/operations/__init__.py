"""The suites that measure long runs and faults: a soak, memory, takeovers, failovers, backups."""
