"""The stored forms of journal entries, snapshots and backups."""
