"""The running server's URL, for commands that were not started with its settings."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from santi.config.settings import Paths
from santi_estate.errors import UnavailableError
from santi_estate.integrity import custody
lazy from santi_contract import http_client


@contextmanager
def publish_url(paths: Paths, url: str) -> Iterator[None]:
    """Keep `url` in a locked file. Requires the writer lock. A full disk is not an error."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(open(_get_address_path(paths), "wb", buffering=0))
            file.write(url.encode())
            fcntl.flock(file, fcntl.LOCK_EX)
        stack.callback(_get_address_path(paths).unlink, missing_ok=True)
        yield


def find_url(paths: Paths) -> str | None:
    """Return the URL. An unlocked file is from a crash or a copy, and may name another server."""
    with suppress(FileNotFoundError), open(_get_address_path(paths)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def create_client(paths: Paths) -> http_client.Client:
    """Return an operator's client of the server that holds the writer lock."""
    if (url := find_url(paths)) is None:
        raise UnavailableError(
            "Another santi-api is using the estate, and is not serving. Try again later."
        )
    return http_client.Client(url, custody.read_operator_key(paths.database, paths.sudo))


def _get_address_path(paths: Paths) -> Path:
    database = paths.database.resolve()
    return database.with_name(f"{database.name}-address")
