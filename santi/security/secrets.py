"""The secret registry. Its values are masked in tool output before that is stored or sent."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from santi.config.credentials import find_credentials, find_variable_credentials
from santi.config.mcp import find_server_secrets
from santi.config.settings import Settings
from santi.processes.environment import REFERENCE_PREFIX, SEED_VARIABLE
from santi_estate.records import environment, webhooks
from santi_estate.storage.table import Txn

MASK = b"[masked]"
MIN_CHARACTERS = 8

# Tokens are too many to register, so they are matched by pattern. Each entry has the prefix,
# the pattern of a complete token, and the pattern of an incomplete token at the end of the data.
_MAX_TOKEN_BYTES = 4200
_TOKEN_PATTERNS = (
    (b"santi1.", rb"santi1\.[\w-]{16,4096}(?:\.[\w-]{1,86})?", rb"santi1\.[\w.-]*\Z"),
    (b"santiagent_", rb"santiagent_[0-9a-f]{32}\w{0,64}", rb"santiagent_\w{0,95}\Z"),
    (b"jobcap_", rb"jobcap_[0-9a-f]{32}", rb"jobcap_[0-9a-f]{0,31}\Z"),
)


def collect_secrets(settings: Settings, environ: Mapping[str, str]) -> Secrets:
    """Return a registry of the secrets in `settings` and `environ`."""
    secrets = Secrets()
    secrets.add(settings.alerts.url or "")
    for profile in settings.providers.values():
        secrets.add(profile.api_key or "")
        entries = (*profile.options.items(), *profile.headers.items(), *profile.extra_body.items())
        for name, value in (("base_url", profile.base_url), *entries):
            for credential in find_credentials(name, value) if isinstance(value, str) else ():
                secrets.add(credential)
                secrets.add(credential.rpartition(" ")[2])  # Without a scheme such as `Bearer`.
    for seed in list_signing_seeds(settings, environ):
        secrets.add(seed)
    for value in settings.environment.values():
        secrets.add_reference(value, environ)
    for server in settings.mcp.values():
        for value in find_server_secrets(server, environ):
            secrets.add(value)
    for name in settings.origin.secret_references:
        secrets.add(environ.get(name, ""))
    # A service manager or a shell may have loaded a `.env` into the environment.
    exported = [each for item in environ.items() for each in find_variable_credentials(*item)]
    for credential in (*settings.origin.dotenv_credentials, *exported):
        secrets.add(credential)
    return secrets


def add_stored_secrets(secrets: Secrets, txn: Txn, environ: Mapping[str, str]) -> None:
    """Add the value of each variable that a record refers to."""
    for reference, _ in environment.REFERENCES.scan(txn):
        secrets.add_reference(reference, environ)
    for _, webhook in webhooks.WEBHOOKS.scan(txn):
        secrets.add_reference(f"env://{webhook.credential}", environ)


def list_signing_seeds(settings: Settings, environ: Mapping[str, str]) -> list[str]:
    """Return the private signing keys in `settings` and `environ`."""
    configured = settings.capability.private_key if settings.capability else ""
    seeds = (seed.strip().rstrip("=") for seed in (configured, environ.get(SEED_VARIABLE, "")))
    return [seed for seed in seeds if len(seed) >= MIN_CHARACTERS]


class Secrets:
    def __init__(self) -> None:
        self.values: frozenset[bytes] = frozenset()

    def add(self, value: str) -> None:
        """Mask `value` from now on, unless it is so short that ordinary text would match."""
        if len(value) >= MIN_CHARACTERS and (stripped := value.strip()):
            # A shell often strips the white space around a value, as in `echo $KEY`.
            secret = stripped if len(stripped) >= MIN_CHARACTERS else value
            # `env | sort` separates the lines of a key file, so each line is masked too.
            lines = (line.strip() for line in stripped.splitlines())
            pieces = (secret, *(line for line in lines if len(line) >= MIN_CHARACTERS))
            self.values |= {piece.encode(errors="surrogateescape") for piece in pieces}

    def on_declared(self, signal: environment.DeclarationChanged) -> None:
        if signal.declaration:
            self.add_reference(signal.declaration.value, os.environ)

    def add_reference(self, value: str, environ: Mapping[str, str]) -> None:
        """Mask what `value` refers to, if it is an `env://` reference."""
        if value.startswith(REFERENCE_PREFIX):
            self.add(environ.get(value.removeprefix(REFERENCE_PREFIX), ""))

    def create_masker(self) -> Masker:
        return Masker(self)

    def get_max_length_bytes(self) -> int:
        """Return an upper bound on the length of a secret."""
        return max([_MAX_TOKEN_BYTES, *map(len, self.values)])

    def locate_spans(
        self, data: bytes, *, final: bool = False
    ) -> tuple[list[tuple[int, int]], int]:
        """Return the sorted spans of secrets, and the length before any incomplete secret."""
        safe_length = (
            len(data) if final else min(self._find_incomplete_starts(data), default=len(data))
        )
        return sorted(self._find_spans(data)), safe_length

    def mask(self, text: str) -> str:
        masked = Masker(self).feed(text.encode(errors="replace"), final=True)
        return masked.decode(errors="replace")

    def mask_output[T](self, output: T) -> T:
        """Mask every string in `output`, keys included."""
        masked: T = self._mask_value(output)
        return masked

    def _mask_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        if isinstance(value, dict):
            return {self._mask_value(key): self._mask_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._mask_value(item) for item in value]
        return value

    def _find_spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        for value in self.values:
            for start in _find_occurrences(data, value):
                yield start, start + len(value)
        for prefix, complete_pattern, _ in _TOKEN_PATTERNS:
            # Match at every prefix, since one token can overlap the start of the next.
            for start in _find_occurrences(data, prefix):
                if match := re.compile(complete_pattern).match(data, start):
                    yield match.span()

    def _find_incomplete_starts(self, data: bytes) -> Iterator[int]:
        """Yield the indexes at which a secret may start that continues past the end of `data`."""
        for value in (*self.values, *(patterns[0] for patterns in _TOKEN_PATTERNS)):
            for start in _find_occurrences(data, value[:1], max(0, len(data) - len(value) + 1)):
                if value.startswith(data[start:]):
                    yield start
                    break
        for _, _, incomplete_pattern in _TOKEN_PATTERNS:
            if match := re.compile(incomplete_pattern).search(
                data, max(0, len(data) - _MAX_TOKEN_BYTES)
            ):
                yield match.start()


class Masker:
    """Masks one byte stream. The result is independent of chunk boundaries."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._pending = b""
        # Secrets can overlap: this many pending bytes are covered by a mask already returned.
        self._masked_pending_bytes = 0

    def feed(self, chunk: bytes, *, final: bool = False) -> bytes:
        """Return masked output. A possible secret prefix is buffered unless `final` is set."""
        data = self._pending + chunk
        spans, safe_length = self._secrets.locate_spans(data, final=final)
        pieces: list[bytes] = []
        cursor = self._masked_pending_bytes
        for start, end in spans:
            if start >= safe_length:
                break
            if start >= cursor:
                pieces += (data[cursor:start], MASK)
            cursor = max(cursor, end)
        pieces.append(data[cursor:safe_length])
        self._pending, self._masked_pending_bytes = data[safe_length:], max(0, cursor - safe_length)
        return b"".join(pieces)


def _find_occurrences(data: bytes, value: bytes, start: int = 0) -> Iterator[int]:
    while (start := data.find(value, start)) >= 0:
        yield start
        start += 1
