"""The suites that measure long runs and faults: a soak, takeovers, failovers and backups."""
