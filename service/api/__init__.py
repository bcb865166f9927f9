"""The HTTP service: routes, schemas, errors and metrics."""
