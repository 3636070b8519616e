"""The subprocess of `response_schemas`, and the only importer of jsonschema.

Each line of stdin is `[schema, instance, cpu_limit_seconds]`, and its line of stdout is a list of
errors. If `instance` is null, the schema itself is checked. The registry is empty, so no reference
is ever retrieved.
"""

import graphlib
import json
import math
import resource
import signal
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError, validators  # type: ignore[import-untyped]
from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

_MAX_ERROR_COUNT = 10
_MAX_ERROR_CHARS = 400
_MEMORY_LIMIT_BYTES = 1024**3
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")


def main() -> None:
    _set_soft_limit(resource.RLIMIT_AS, _MEMORY_LIMIT_BYTES)
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    for line in sys.stdin.buffer:
        print(json.dumps(_list_errors_with_timeout(*json.loads(line))), flush=True)


def _set_soft_limit(kind: int, limit: int) -> None:
    if resource.getrlimit(kind)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(kind, (limit, resource.RLIM_INFINITY))


def _list_errors_with_timeout(
    schema: str, instance: str | None, cpu_limit_seconds: float
) -> list[str]:
    def raise_timeout(*_: object) -> NoReturn:
        raise TimeoutError(f"validation exceeded {cpu_limit_seconds:g} s of CPU time")

    # SIGXCPU ends the process if native code never lets the handler of SIGPROF run.
    _set_soft_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + cpu_limit_seconds) + 10)
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, cpu_limit_seconds)
    try:
        errors = list_errors(json.loads(schema), instance)
    except Exception as error:  # jsonschema raises built-in exceptions for some malformed schemas.
        errors = [f"{type(error).__name__}: {error}"]
    signal.setitimer(signal.ITIMER_PROF, 0)
    return [_truncate_error(error) for error in errors]


def list_errors(schema: dict[str, Any], instance: str | None) -> list[str]:
    validator_class = validators.validator_for(schema, default=Draft202012Validator)
    if instance is not None:
        found = validator_class(schema, registry=Registry()).iter_errors(json.loads(instance))
        errors = (best_match([error]) for error in islice(found, _MAX_ERROR_COUNT))
        return [f"{error.json_path}: {error.message}" for error in errors]
    try:
        validator_class.check_schema(schema)
        graphlib.TopologicalSorter(_build_reference_graph(schema, validator_class)).prepare()
    except SchemaError as error:
        return [f"{error.json_path}: {error.message}"]
    except Unresolvable as error:
        return [f"the reference {error.ref!r} is not within the schema"]
    except graphlib.CycleError:
        return ["a $ref cycle applies a subschema to the same value without end"]
    return []


def _build_reference_graph(schema: dict[str, Any], validator_class: Any) -> dict[int, list[int]]:
    """Resolve every reference. An edge leads to a subschema that applies to the same value."""
    specification = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    root_resolver = Registry[Any]().resolver_with_root(specification.create_resource(schema))
    graph: dict[int, list[int]] = {}
    subschemas: list[tuple[Any, Any]] = [(schema, root_resolver)]
    targets: list[tuple[Any, Any]] = []
    while subschemas or targets:
        is_target = not subschemas
        node, resolver = (subschemas or targets).pop()
        if id(node) in graph:
            continue
        if is_target:  # It is under an unknown keyword, which the metaschema does not check.
            validator_class.check_schema(node)
        if not isinstance(node, dict):
            continue
        resolved = [resolver.lookup(node[key]) for key in _REFERENCE_KEYWORDS if key in node]
        targets += ((each.contents, each.resolver) for each in resolved)
        graph[id(node)] = [id(each.contents) for each in resolved]
        graph[id(node)] += map(id, _iterate_in_place_subschemas(node))
        for child in specification.subresources_of(node):
            if isinstance(child, dict):
                child_resolver = resolver.in_subresource(specification.create_resource(child))
                subschemas.append((child, child_resolver))
    return graph


def _iterate_in_place_subschemas(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from schema.get(keyword, ())
    yield from (schema[keyword] for keyword in ("not", "if", "then", "else") if keyword in schema)
    yield from schema.get("dependentSchemas", {}).values()


def _truncate_error(error: str) -> str:
    """Keep the path at the start and the violated constraint at the end."""
    half = _MAX_ERROR_CHARS // 2
    return error if len(error) <= _MAX_ERROR_CHARS else f"{error[:half]} ... {error[-half:]}"


if __name__ == "__main__":
    main()
