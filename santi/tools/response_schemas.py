"""Validates response schemas and answers, in reused subprocesses that have CPU and memory limits.

A `pattern` or a combinator can take exponential time, and `re` holds the GIL while it matches.
"""

import re
from typing import Any

import msgspec

from santi.processes.worker_pool import WorkerPool
from santi_estate.errors import InvalidError, UnavailableError

MAX_SCHEMA_BYTES = 64 * 1024
MAX_DEPTH = 64
CPU_LIMIT_SECONDS = 3.0
_MAX_CACHED_SCHEMAS = 128
_CODE_FENCE = re.compile(r"```(?:json)?\r?\n(.*)```", re.DOTALL | re.IGNORECASE)

_validators = WorkerPool("santi.tools.schema_validator", max_workers=4, idle_timeout_seconds=300)
_valid_schemas: set[str] = set()


async def validate_schema(schema: dict[str, Any] | None) -> str | None:
    """Return `schema` as JSON text. Raise `InvalidError` if answers cannot be checked with it."""
    if schema is None:
        return None
    try:
        encoded = msgspec.json.encode(schema)
    except RecursionError:
        raise _build_schema_error(f"it is nested over {MAX_DEPTH} levels deep") from None
    if len(encoded) > MAX_SCHEMA_BYTES:
        raise _build_schema_error(f"it is over {MAX_SCHEMA_BYTES} bytes")
    if (text := encoded.decode()) in _valid_schemas:
        return text
    if _exceeds_max_depth(schema):
        raise _build_schema_error(f"it is nested over {MAX_DEPTH} levels deep")
    try:
        errors = await _run_validator(text, None)
    except OSError as error:
        raise UnavailableError(f"`response_schema` was not checked: {error}. Retry.") from None
    if errors:
        raise _build_schema_error(errors[0])
    if len(_valid_schemas) >= _MAX_CACHED_SCHEMAS:
        _valid_schemas.pop()
    _valid_schemas.add(text)
    return text


async def validate_answer(schema: str, answer: str) -> tuple[str | None, list[str]]:
    """Return the JSON text of `answer` and no errors, or None and at least one error."""
    answer = answer.strip()
    if fenced := _CODE_FENCE.fullmatch(answer):
        answer = fenced[1]
    try:
        value = msgspec.json.decode(answer)
    except (msgspec.DecodeError, RecursionError) as error:
        return None, [f"The reply is not one JSON value: {error}"]
    if _exceeds_max_depth(value):
        return None, [f"The value is nested over {MAX_DEPTH} levels deep"]
    output = msgspec.json.encode(value).decode()
    errors = await _run_validator(schema, output)
    return None if errors else output, errors


async def _run_validator(schema: str, instance: str | None) -> list[str]:
    request = msgspec.json.encode((schema, instance, CPU_LIMIT_SECONDS))
    return msgspec.json.decode(await _validators.send_request(request), type=list[str])


def _exceeds_max_depth(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return any(isinstance(each, dict | list) for each in level)


def _build_schema_error(cause: str) -> InvalidError:
    return InvalidError(
        f"`response_schema` is invalid: {cause}. Send a self-contained JSON Schema.",
        field="response_schema",
    )
