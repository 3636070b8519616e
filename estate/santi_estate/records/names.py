"""The syntax of the names of souls and strands, which is disjoint from that of their ids."""

import re
import unicodedata

from santi_estate.errors import ConflictError, InvalidError

MAX_NAME_CHARS = 80
_MAX_COMPOSED_CHARS = 4 * MAX_NAME_CHARS  # Bounds the work: no longer text composes to a name.
SOUL_ID_PREFIX = "soul_"
STRAND_ID_PREFIX = "ss_"
# A ZWNJ or ZWJ that can affect rendering: one that follows a visible character and is adjacent to
# a non-ASCII one. Any other would only make two different names look identical.
_JOINER, _NON_ASCII = r"[\u200c\u200d]", r"[^\x00-\x7f\u200c\u200d]"
_VALID_JOINER = re.compile(rf"(?<={_NON_ASCII}){_JOINER}|(?<=[!-~]){_JOINER}(?={_NON_ASCII})")


def compose_characters(name: str) -> str:
    """Return `name` in NFC, so that canonically equivalent spellings are one name."""
    return unicodedata.normalize("NFC", name[:_MAX_COMPOSED_CHARS]) + name[_MAX_COMPOSED_CHARS:]


def normalize_name(name: str) -> str:
    """Return `name` in NFC with whitespace collapsed. Raise `InvalidError` if it is not valid."""
    name = compose_characters(" ".join(name.split()))
    if problem := find_name_problem(name):
        raise InvalidError(f"`name` {name[:100]!r} {problem}. Choose another.", field="name")
    return name


def find_name_problem(name: str) -> str | None:
    """A valid name is usable as one segment of a URL path."""
    if not 0 < len(name) <= MAX_NAME_CHARS:
        return f"must have 1 to {MAX_NAME_CHARS} characters"
    if not _VALID_JOINER.sub("", name).isprintable() or "/" in name:
        return "contains a slash or a character that is not printable"
    if name in (".", ".."):
        return "is a relative path"
    if name.startswith((SOUL_ID_PREFIX, STRAND_ID_PREFIX)):
        return f"begins like an id, with {SOUL_ID_PREFIX} or {STRAND_ID_PREFIX}"
    return None


def build_conflict_error(name: str, owner_id: str) -> ConflictError:
    return ConflictError(
        f"`name` {name!r} is in use by {owner_id}. Choose another, or rename that one.",
        field="name",
    )
