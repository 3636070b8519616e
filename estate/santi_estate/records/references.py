"""Resolves a reference to a soul or a strand: its id, its name, or a unique prefix of its id.

A reference that matches nothing is returned unchanged, and fails later as an unknown id does.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from santi_estate.errors import InvalidError
from santi_estate.records import souls, strands
from santi_estate.records.names import (
    SOUL_ID_PREFIX,
    STRAND_ID_PREFIX,
    compose_characters,
    find_name_problem,
)
from santi_estate.records.souls import SOULS, Soul
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.storage.table import SEPARATOR, Table, Txn

_MAX_LISTED_CANDIDATES = 10
MAX_CANDIDATES = _MAX_LISTED_CANDIDATES + 1  # The last shows that there are more.
_ID_DIGITS = 32
_SOUL_ID_CHARS = len(SOUL_ID_PREFIX) + _ID_DIGITS
_STRAND_ID_CHARS = len(STRAND_ID_PREFIX) + _ID_DIGITS


def is_full_id(reference: str) -> bool:
    if reference.startswith(STRAND_ID_PREFIX):
        return len(reference) == _STRAND_ID_CHARS
    is_soul_length = len(reference) == _SOUL_ID_CHARS or reference == souls.DEFAULT
    return is_soul_length and reference.startswith(SOUL_ID_PREFIX)


def resolve_soul(txn: Txn, reference: str, allowed_ids: Sequence[str] | None = None) -> str:
    """Consider only the souls in `allowed_ids`, or all if it is None."""
    if is_full_id(reference):
        return reference
    matches: Iterable[Soul]
    if soul_id := souls.BY_NAME.get(txn, compose_characters(reference)):
        matches = [SOULS.require(txn, soul_id)]
    else:
        matches = (soul for _, soul in _scan_by_id(txn, SOULS, SOUL_ID_PREFIX, reference, None))
    allowed = (soul for soul in matches if allowed_ids is None or soul.id in allowed_ids)
    return select_candidate(reference, list(islice(allowed, MAX_CANDIDATES)))


def resolve_soul_names(txn: Txn, entries: Iterable[str]) -> list[str]:
    """Replace the names in a setting with ids. A prefix is kept, as it may become ambiguous."""
    return [souls.BY_NAME.get(txn, compose_characters(entry)) or entry for entry in entries]


def resolve_strand(txn: Txn, reference: str, strand_ids: Iterable[str] | None = None) -> str:
    """Consider only the strands in `strand_ids`, or all if it is None."""
    if is_full_id(reference):
        return reference
    reference = compose_characters(reference)
    if strand_ids is None:
        rows = (strand for _, strand in scan_strands(txn, reference, None))
    else:
        rows = (STRANDS.require(txn, each) for each in strand_ids)
    matches = (strand for strand in rows if is_strand_match(reference, strand))
    return select_candidate(reference, list(islice(matches, MAX_CANDIDATES)))


def scan_strands(txn: Txn, reference: str, after: str | None) -> Iterator[tuple[str, Strand]]:
    """Yield the strands that match `reference` or formerly had that name, sub-agents last."""
    yield from _scan_by_id(txn, STRANDS, STRAND_ID_PREFIX, reference, after)
    if not find_name_problem(reference):
        for key, _ in strands.BY_NAME.scan(txn, reference, after=after):
            yield key, STRANDS.require(txn, key.rpartition(SEPARATOR)[2])


def is_strand_match(reference: str, strand: Strand) -> bool:
    if _is_id_prefix(reference, STRAND_ID_PREFIX):
        return strand.id.startswith(reference)
    return strand.name == reference


def select_candidate(reference: str, candidates: Sequence[Soul] | Sequence[Strand]) -> str:
    """Return the id of the only candidate. Raise `InvalidError` if `reference` is ambiguous.

    A strand that has no owner takes precedence over sub-agents, whose names models choose.
    """
    if not candidates:
        return reference
    first = candidates[0]
    is_root_name = isinstance(first, Strand) and first.owner is None and first.name == reference
    if len(candidates) == 1 or is_root_name or first.id == reference:
        return first.id
    kind = "strand" if isinstance(first, Strand) else "soul"
    listed = [f"{each.id} ({each.name})" if each.name else each.id for each in candidates]
    listed[_MAX_LISTED_CANDIDATES:] = ["and more"] * (len(listed) > _MAX_LISTED_CANDIDATES)
    raise InvalidError(
        f"{reference!r} matches several {kind}s: {', '.join(listed)}. Give one of these ids.",
        field=kind,
    )


def _is_id_prefix(reference: str, id_prefix: str) -> bool:
    """`id_prefix` alone is excluded: it is what an unset shell variable leaves."""
    return reference.startswith(id_prefix) and reference != id_prefix


def _scan_by_id[T](
    txn: Txn, table: Table[T], id_prefix: str, reference: str, after: str | None
) -> Iterator[tuple[str, T]]:
    if _is_id_prefix(reference, id_prefix):
        if after is None and (exact := table.get(txn, reference)):
            yield reference, exact
        rows = table.scan(txn, after=after or reference)
        yield from takewhile(lambda row: row[0].startswith(reference), rows)
