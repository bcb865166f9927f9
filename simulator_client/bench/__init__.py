"""The suites of `raise-scheduler bench`. `runner` lists them, and `frame` has what they share."""
