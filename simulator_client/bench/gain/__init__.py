"""The benchmarks of the `gain` command."""
