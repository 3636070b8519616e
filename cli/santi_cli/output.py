"""Program output: JSON for a pipe, tables for a terminal, and diagnostics on stderr."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
lazy import unicodedata

from santi_contract.escaping import (
    escape_control_characters,
    escape_json_controls,
    escape_single_line,
)

# Maps each heading to a dotted path into the row, or to a function of the row.
Columns = Mapping[str, str | Callable[[Any], object]]

_COLUMN_GAP = "  "
_MAX_CELL_WIDTH = 60
_MAX_CELL_CHARS = 1000
_MIN_LAST_COLUMN_WIDTH = 40  # Wide enough for an id.


def write_stdout(text: str) -> None:
    """Write and flush `text`. Control characters are escaped only if stdout is a terminal."""
    sys.stdout.write(escape_control_characters(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def print_stderr(text: str) -> None:
    """Print `text` on stderr, with control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Print a value as JSON. In a turn's shell it is compact, since a model pays for each token."""
    separators = None
    if os.environ.get("SANTI_TURN_ID"):
        indent, separators = None, (",", ":")
    text = json.dumps(value, indent=indent, separators=separators, ensure_ascii=False)
    print(escape_json_controls(text), flush=True)


def print_table(rows: Sequence[Any], columns: Columns) -> None:
    """Print `rows` under headings. The last column takes the remaining terminal width."""
    lines = [[heading.upper() for heading in columns]]
    lines += [[_format_cell(row, source) for source in columns.values()] for row in rows]
    widths = [
        min(max(map(measure_width, cells)), _MAX_CELL_WIDTH) for cells in zip(*lines, strict=True)
    ]
    used_width = sum(column_width + len(_COLUMN_GAP) for column_width in widths[:-1])
    widths[-1] = max(_get_terminal_width() - used_width, _MIN_LAST_COLUMN_WIDTH)
    output = "\n".join(
        _COLUMN_GAP.join(map(pad_or_truncate, line, widths, strict=False)).rstrip()
        for line in lines
    )
    print(output, flush=True)
    if "…" in output:
        print_stderr("Text that ends in … is truncated: --json prints it in full.")


def _format_cell(row: Any, source: str | Callable[[Any], object]) -> str:
    value = row
    if isinstance(source, str):
        for name in source.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    else:
        value = source(row)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    text = "-" if value in (None, "") else str(value)
    return escape_single_line(text[:_MAX_CELL_CHARS]) + ("…" if len(text) > _MAX_CELL_CHARS else "")


def pad_or_truncate(text: str, column_width: int) -> str:
    if measure_width(text) > column_width:
        text = text[:column_width]
        while measure_width(text) >= column_width:
            text = text[:-1]
        text += "…"
    return text + " " * (column_width - measure_width(text))


def measure_width(text: str) -> int:
    """Return the width of `text` in terminal columns."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


def _get_terminal_width() -> int:
    return (os.get_terminal_size().columns if sys.stdout.isatty() else 0) or 120
