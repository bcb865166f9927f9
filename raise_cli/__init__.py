"""The `raise-scheduler` command. Each command imports what is heavy only when it runs."""
