"""The journal and the transition buffer, in SQLite or Redis behind one interface."""
