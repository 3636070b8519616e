"""Converts text and queries to the form that FTS5 needs, and snippets back."""

import re

from santi_estate.errors import InvalidError

# FTS5 splits tokens only at spaces and punctuation, which these scripts do not put between words:
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. Each of their characters is indexed as a token,
# so a word of a query matches as a phrase.
_UNSPACED_RUN = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]+"
)
_TOKEN_SEPARATOR = "\N{INVISIBLE SEPARATOR}"
_MAX_QUERY_CHARS = 2000
_OPERATOR = r"\b(AND|OR|NOT|NEAR)\b"


def insert_separators(text: str) -> str:
    if text.isascii():
        return text
    return re.sub(_UNSPACED_RUN, lambda run: _TOKEN_SEPARATOR.join(["", *run[0], ""]), text)


def remove_separators(snippet: str) -> str:
    return snippet.replace(_TOKEN_SEPARATOR, "")


def list_fts5_expressions(query: str) -> list[str]:
    """Return the interpretations of `query`. The first that is valid FTS5 is to be used."""
    _validate_query(query)
    return [query, _quote_punctuated_terms(query)]


def list_transcript_expressions(query: str, *, is_plain: bool) -> list[str]:
    """Like `list_fts5_expressions`, but an invalid `query` that has no operator is plain text."""
    if is_plain:
        _validate_query(query)
        return [_quote_all_terms(query, match_prefixes=True)]
    fallback = [] if re.search(_OPERATOR, query) else [_quote_all_terms(query)]
    return [*list_fts5_expressions(query), *fallback]


def _validate_query(query: str) -> None:
    if len(query) > _MAX_QUERY_CHARS or "\0" in query:
        raise InvalidError(
            f"A query is text of at most {_MAX_QUERY_CHARS} characters.", field="query"
        )


def _quote_all_terms(query: str, *, match_prefixes: bool = False) -> str:
    """A quoted phrase is never a prefix. Nor is one character, which would match most rows."""
    return " ".join(
        f'"{phrase or word}"{"*" if match_prefixes and re.search(r"\w.*\w", word) else ""}'
        for phrase, word in re.findall(r'"([^"]*)"|([^\s"]+)|"', query)
    )


def _quote_punctuated_terms(query: str) -> str:
    """`foo.py` and `CR-01` become phrases. Operators, column names and prefixes stay."""

    def quote_term(term_match: re.Match[str]) -> str:
        parts = re.fullmatch(r"((?:subject|body):)?(.*?)(\*?,?)", term_match[0], re.DOTALL)
        assert parts
        column, word, suffix = parts[1] or "", parts[2], parts[3]
        if word.startswith('"') or re.fullmatch(r"\w*", word):
            return term_match[0] if "NEAR(" in query else term_match[0].removesuffix(",")
        return f'{column}"{word}"{suffix if "NEAR(" in query else suffix.removesuffix(",")}'

    return re.sub(r'"[^"]*"?|[^\s"()]+', quote_term, query)
