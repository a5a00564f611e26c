"""Notices on standard error."""

import json
import logging
from datetime import UTC, datetime

log = logging.getLogger("rowcall")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": record.getMessage()})


def log_as_text() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rowcall: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def log_as_json() -> None:
    for handler in log.handlers:
        handler.setFormatter(_JsonLines())
