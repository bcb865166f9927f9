"""Plans one workflow ahead of time, for makespan and the cost of leased machines."""
