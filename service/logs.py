"""The log, on standard error: a line of text or a JSON object for each record."""

import json
import logging
from datetime import UTC, datetime

from service.settings import LogFormat

_TEXT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
# What a call may add with `extra`.
_FIELDS = ("event", "pool", "who", "action")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else logging.Formatter(_TEXT))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)


def about(event: str, pool: str | None = None) -> dict[str, str]:
    """Return a record's `extra`, by which a program can find it without parsing the message."""
    return {"event": event} if pool is None else {"event": event, "pool": pool}
