"""The suites that measure the cost and makespan planners."""
