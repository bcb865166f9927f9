"""The Prometheus metrics that are read at each scrape."""
