"""The adapter kit: all that an engine's adapter needs and that is the same for every engine.

An adapter tells a `Session` what happens in its engine, and carries out the session's orders.
See docs/guides/own-engine.md.
"""

from raise_client.adapters._session import Session
from raise_client.adapters._settings import Settings
from raise_client.adapters._work import Cancel, Start, Task, Workflow

__all__ = ["Cancel", "Session", "Settings", "Start", "Task", "Workflow"]
