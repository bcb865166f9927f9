"""The SQLite and Redis stores."""
