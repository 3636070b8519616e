"""Numbered lines and diffs. Secrets are masked before truncation, which could expose a part."""

import codecs
import difflib
import heapq
from collections.abc import Iterable

from santi.security.secrets import MASK, Secrets

_MAX_LINE_CHARACTERS = 200
_MAX_EXCERPT_LINES = 30
_MAX_COMPARED_LINES = 400
_MAX_SEARCHED_BYTES = 256 * 1024
_MAX_ANCHOR_LINES = 8
_MAX_CANDIDATE_LINES = 16
_CONTEXT_LINES = 2


def split_masked_lines(data: bytes, secrets: Secrets, *, final: bool = True) -> list[str]:
    """Split at LF or CRLF only. A multi-line secret keeps its line count.

    Unless `final` is set, `data` is a prefix, and a possible start of a secret is dropped.
    """
    spans, safe_length = secrets.locate_spans(data, final=final)
    pieces: list[bytes] = []
    cursor = 0
    for start, end in spans:
        if cursor <= start < safe_length:
            pieces += (data[cursor:start], MASK)
        if start < safe_length and end > cursor:
            pieces.append((b"\n" + MASK) * data.count(b"\n", max(start, cursor), end))
            cursor = end
    pieces.append(data[cursor:safe_length])
    text = b"".join(pieces).removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    return text.replace("\r\n", "\n").split("\n")


def find_line_start(data: bytes, offset: int) -> int:
    return data.rfind(b"\n", 0, offset) + 1


def find_line_end(data: bytes, offset: int) -> int:
    """Return the offset after the line's terminator."""
    return data.find(b"\n", offset) + 1 or len(data)


def format_lines_at(data: bytes, offsets: Iterable[int], line_count: int, secrets: Secrets) -> str:
    """Number `line_count` lines from each offset, with context."""
    numbered: dict[int, str] = {}
    for offset in offsets:
        start = end = find_line_start(data, offset)
        for _ in range(_CONTEXT_LINES):
            start = find_line_start(data, max(0, start - 1))
        for _ in range(min(line_count, _MAX_EXCERPT_LINES) + _CONTEXT_LINES):
            end = find_line_end(data, end)
        lines = _split_excerpt(data[start:end], secrets)
        numbered.update(enumerate(lines, data.count(b"\n", 0, start) + 1))
    return _join_lines([f"{number}\t{line}" for number, line in numbered.items()])


def format_nearest_lines(data: bytes, old_text: bytes, secrets: Secrets) -> str:
    """Number the lines of `data` that most resemble `old_text`, which `data` does not contain."""
    old_lines = [line.strip() for line in old_text.split(b"\n", _MAX_EXCERPT_LINES)]
    anchors = sorted(filter(None, old_lines), key=len, reverse=True)[:_MAX_ANCHOR_LINES]
    anchor = next((line for line in anchors if line in data), None)
    found = anchor
    if anchor is None and anchors:
        anchor = anchors[0]
        found = _find_similar_line(data[:_MAX_SEARCHED_BYTES], anchor[:_MAX_LINE_CHARACTERS])
    offset = find_line_start(data, data.find(found)) if found else 0
    for _ in range(old_lines.index(anchor) if anchor else 0):
        offset = find_line_start(data, max(0, offset - 1))
    return format_lines_at(data, [offset], len(old_lines), secrets)


def format_diff(before: bytes, after: bytes, first_line: int, secrets: Secrets) -> str:
    """Return a short unified diff of two runs of whole lines that start at `first_line`."""
    old_lines, new_lines = _split_excerpt(before, secrets), _split_excerpt(after, secrets)
    is_partial = max(len(old_lines), len(new_lines)) > _MAX_COMPARED_LINES
    matcher = difflib.SequenceMatcher(
        None, old_lines[:_MAX_COMPARED_LINES], new_lines[:_MAX_COMPARED_LINES]
    )
    lines = []
    for group in matcher.get_grouped_opcodes(1):
        lines.append(f"@@ -{first_line + group[0][1]} +{first_line + group[0][3]} @@")
        for tag, old_start, old_end, new_start, new_end in group:
            sign = " " if tag == "equal" else "-"
            lines += (sign + line for line in old_lines[old_start:old_end])
            if tag != "equal":
                lines += (f"+{line}" for line in new_lines[new_start:new_end])
    return _join_lines([*lines, "[...]"] if is_partial else lines)


def _find_similar_line(data: bytes, target: bytes) -> bytes | None:
    """Preselect lines by shared n-grams, because difflib takes cubic time on repetitive text."""
    target_ngrams = _collect_ngrams(target)

    def compute_similarity(line: bytes) -> float:
        ngrams = _collect_ngrams(line)
        return len(ngrams & target_ngrams) / len(ngrams | target_ngrams)

    lines = dict.fromkeys(line.strip()[:_MAX_LINE_CHARACTERS] for line in data.split(b"\n"))
    candidates = heapq.nlargest(_MAX_CANDIDATE_LINES, lines, key=compute_similarity)
    return next(iter(difflib.get_close_matches(target, candidates, 1, 0.4)), None)


def _collect_ngrams(line: bytes) -> set[bytes]:
    """Short n-grams match a short line, and long ones distinguish lines of few symbols."""
    return {line[start : start + length] for length in (2, 12) for start in range(len(line))}


def _split_excerpt(data: bytes, secrets: Secrets) -> list[str]:
    is_complete = len(data) <= _MAX_SEARCHED_BYTES
    lines = split_masked_lines(data[:_MAX_SEARCHED_BYTES], secrets, final=is_complete)
    return lines if lines[-1] else lines[:-1]


def _join_lines(lines: list[str]) -> str:
    shown = [
        line if len(line) <= _MAX_LINE_CHARACTERS else f"{line[:_MAX_LINE_CHARACTERS]}[...]"
        for line in lines[:_MAX_EXCERPT_LINES]
    ]
    return "\n".join([*shown, "[...]"] if len(lines) > _MAX_EXCERPT_LINES else shown)
