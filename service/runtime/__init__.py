"""A running server's open pools, leases, child processes and background jobs."""
