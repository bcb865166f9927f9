"""`bench`: the suites, their measurement and the report."""
