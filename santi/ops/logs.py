"""Logging to stderr with secrets masked: JSON lines, or text on a terminal."""

import json
import logging
import sys
import threading

from santi.security.secrets import Secrets
from santi_contract.escaping import escape_control_characters
from santi_estate.ids import format_timestamp

_FIELDS = ("strand", "turn", "incident", "code", "scope")
_log = logging.getLogger(__name__)


class LogFormatter(logging.Formatter):
    """Every record of every library passes through `format`."""

    def __init__(self, secrets: Secrets, *, terminal: bool) -> None:
        super().__init__()
        self._secrets = secrets
        self._terminal = terminal

    def configure_logging(self, level_name: str) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(self)
        logging.basicConfig(handlers=[handler], force=True)
        self.set_level(level_name)
        logging.captureWarnings(True)
        # Otherwise a record that cannot be formatted is printed with its arguments, unmasked.
        logging.raiseExceptions = False
        sys.excepthook = lambda _, error, __: _log.critical("the server crashed", exc_info=error)
        threading.excepthook = lambda hook: _log.error("a thread failed", exc_info=hook.exc_value)
        sys.unraisablehook = lambda hook: _log.error("a clean-up failed", exc_info=hook.exc_value)

    def set_level(self, level_name: str) -> None:
        level = logging.getLevelNamesMapping()[level_name.upper()]
        # Below a warning, libraries write a line for each request, often with its URL or body.
        logging.getLogger().setLevel(max(level, logging.WARNING))
        for package in ("santi", "santi_estate"):
            logging.getLogger(package).setLevel(level)

    def replace_secrets(self, secrets: Secrets) -> None:
        """Mask the running server's `secrets`, which include those declared after boot."""
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        fields |= {name: str(value) for name in _FIELDS if (value := getattr(record, name, None))}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        # Mask before JSON encoding, which could escape characters of a secret.
        fields = {name: self._secrets.mask(value) for name, value in fields.items()}
        time, level = format_timestamp(record.created), record.levelname.lower()
        if not self._terminal:
            return json.dumps({"time": time, "level": level, "logger": record.name} | fields)
        message, traceback = fields.pop("message"), fields.pop("traceback", "")
        ids = "".join(f" {name}={value}" for name, value in fields.items())
        text = f"{time} {level.upper()} {message}{ids}\n{traceback}".rstrip()
        return escape_control_characters(text).replace("\n", "\n    ")
