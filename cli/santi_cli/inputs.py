"""Options and input parsing shared by several commands."""

import os
import re
from typing import IO

import click

from santi_contract.http_client import InvalidInputError

STRAND_ID_PATTERN = re.compile(r"ss_\w+")
MAX_INPUT_BYTES = 16 << 20  # The server's maximum request body size.
_UNIT_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}

directory_option = click.option(
    "--directory",
    metavar="PATH",
    help="The project directory, or `default` to set none.",
    callback=lambda _context, _option, path: (
        path and (path if path == "default" else os.path.abspath(os.path.expanduser(path)))
    ),
)
name_option = click.option(
    "--name", help="A unique name, usable in place of the id. `default` sets none."
)
provider_option = click.option(
    "--provider", metavar="PROFILE", help="A profile in santi.toml, or `default`."
)
wait_option = click.option(
    "--wait",
    "wait_seconds",
    type=click.IntRange(0, 3600),
    metavar="SECONDS",
    help="Wait this long for the receipt to settle. Exit 0 only if it completes.",
)


def parse_duration(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    normalized = text.strip().lower()
    parts = re.findall(r"(\d{1,12}) *([wdhms]?)", normalized)
    if not re.fullmatch(r"\d{1,12}|(\d{1,12} *[wdhms] *)+", normalized):
        raise click.BadParameter(f"{text!r} is not a duration such as 90s, 10m, 1h30m, 2d or 1w.")
    return sum(int(count) * _UNIT_SECONDS[unit or "s"] for count, unit in parts)


def read_bytes(file: IO[bytes]) -> bytes:
    data = file.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise InvalidInputError(
            f"{file.name} is over 16 MiB. Store it with `santi object put` instead."
        )
    return data


def read_text(file: IO[bytes]) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{file.name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None


def read_text_option(flag: str, text: str | None, file: IO[bytes] | None) -> str | None:
    """Return the value of an option pair such as --summary and --summary-file."""
    if file and text is not None:
        raise click.UsageError(f"Give {flag} or {flag}-file, not both.")
    return read_text(file) if file else text


def build_patch_body(**options: str | None) -> dict[str, object]:
    """Build a PATCH body from the `options` that are not None, mapping `default` to null."""
    body: dict[str, object] = {name: value for name, value in options.items() if value is not None}
    if not body:
        flags = ", ".join("--" + name.replace("_", "-") for name in options)
        raise click.UsageError(f"Give at least one of {flags}.")
    if options.get("approvals") in ("on", "off"):
        body["approvals"] = body["approvals"] == "on"
    return {name: None if value == "default" else value for name, value in body.items()}


def create_enum_choice(*values: str) -> click.Choice[str]:
    """Return a choice of API enum `values`, shown with hyphens. Underscores are also accepted."""
    return _HyphenatedChoice(values)


class _HyphenatedChoice(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(choice).replace("_", "-")
