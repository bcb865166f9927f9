"""Readers of the records that workflow engines and batch systems keep of their runs."""
