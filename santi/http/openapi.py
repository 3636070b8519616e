"""The OpenAPI document, derived from the types that validate requests."""

import inspect
import re
from collections.abc import Mapping
from importlib.metadata import version
from types import UnionType
from typing import Any, get_args

import msgspec

from santi.http.descriptions import add_property_descriptions
from santi.http.exchange import Stream
from santi.http.routing import PREFIX, Access, Route
from santi_estate.errors import Fault

Json = dict[str, Any]
Schemas = dict[Any, Json]  # By type.

_SECURITY: dict[Access, list[Json]] = {
    Access.OPERATOR: [{"operator": []}, {}],
    Access.ZONE: [{"zone": []}],
    Access.OPERATOR_OR_ZONE: [{"operator": []}, {"zone": []}, {}],
    Access.OPEN: [],
}
_SCHEMES = {
    "agent": "The scoped token of a confined shell call or job, from its SANTI_API_KEY.",
    "operator": "The key that `santi-api key` prints. The server's own user needs none locally.",
    "zone": "A downstream's token.",
}
_DESCRIPTION = (
    "The server also has `GET /v1/models`, `GET /v1/models/{model}` and "
    "`POST /v1/chat/completions`. Their requests, responses and errors follow OpenAI's OpenAPI "
    "document instead of this one. docs/openai.md lists the supported fields."
)
_REFERENCE = "#/components/schemas/{name}"
_TEXT: Json = {"type": "string"}
_BYTES = {"schema": _TEXT | {"format": "binary"}}


class UnknownPath(msgspec.Struct):
    error: str


def build_document(routes_by_tag: Mapping[str, list[Route]]) -> Json:
    """Describe the routes under `PREFIX`."""
    routes = {
        route: tag
        for tag, tagged_routes in routes_by_tag.items()
        for route in tagged_routes
        if route.path.startswith(PREFIX)
    }
    types: list[Any] = [Fault, UnknownPath]
    for route in routes:
        types += [each for each in (route.body_type, route.query_type) if each]
        types += _list_json_result_types(route)
        types += [each for data in route.events.values() for each in data]
    type_schemas, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    add_property_descriptions(components)
    schemas = dict(zip(types, type_schemas, strict=True))
    paths: dict[str, Json] = {}
    for route, tag in routes.items():
        operation = _describe_operation(route, tag, schemas, components)
        paths.setdefault(route.path.replace("{*", "{"), {})[route.method.lower()] = operation
    for query_type in {route.query_type for route in routes} - {None}:
        del components[
            _get_component_name(schemas[query_type])
        ]  # Its fields have become parameters.
    return {
        "openapi": "3.1.0",
        "info": {"title": "santi", "version": version("santi"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                name: {"type": "http", "scheme": "bearer", "description": description}
                for name, description in _SCHEMES.items()
            },
        },
    }


def build_reference(struct: type) -> Json:
    """Return a `$ref` to `struct` for a handwritten schema. A route must also use `struct`."""
    return {"$ref": _REFERENCE.format(name=struct.__name__)}


def _list_security_requirements(route: Route) -> list[Json]:
    accepts_agent = route.agent_rule is not None and route.access is not Access.OPEN
    return [*_SECURITY[route.access], *([{"agent": []}] if accepts_agent else [])]


def _describe_operation(route: Route, tag: str, schemas: Schemas, components: Json) -> Json:
    success = {"description": "Success", "content": _describe_success_content(route, schemas)}
    error_content = _build_json_content(_build_union_schema([Fault, UnknownPath], schemas))
    operation: Json = {
        "operationId": route.name,
        "tags": [tag],
        "description": inspect.getdoc(route.handler) or "",
        "security": _list_security_requirements(route),
        "parameters": _describe_parameters(route, schemas, components),
        "responses": {
            "default": {"description": "An error", "content": error_content},
            **{str(status): success for status in (route.status, *route.other_statuses)},
        },
    }
    if route.body_type:
        # An empty body is decoded as `{}`.
        required = bool(components[_get_component_name(schemas[route.body_type])]["required"])
        content = _build_json_content(schemas[route.body_type])
        operation["requestBody"] = {"required": required, "content": content}
    elif route.raw_bodies:
        operation["requestBody"] = {"content": dict.fromkeys(route.raw_bodies, _BYTES)}
    return operation


def _describe_parameters(route: Route, schemas: Schemas, components: Json) -> list[Json]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"\{\*?(\w+)\}", route.path)
    ]
    parameters += [{"name": name, "in": "header", "schema": _TEXT} for name in route.headers]
    if route.query_type:
        query = components[_get_component_name(schemas[route.query_type])]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": each}
            for name, each in query["properties"].items()
        ]
    return parameters


def _describe_success_content(route: Route, schemas: Schemas) -> Json:
    if route.events:
        frames = [
            _describe_frame(name, _build_union_schema(types, schemas))
            for name, types in route.events.items()
        ]
        return {"text/event-stream": {"schema": {"oneOf": frames}}}
    if results := _list_json_result_types(route):
        return _build_json_content(_build_union_schema(results, schemas)) | dict.fromkeys(
            route.other_media, _BYTES
        )
    return {"*/*": {}} if route.result_type is Stream else {}


def _describe_frame(event: str, data: Json) -> Json:
    """OpenAPI 3.1 has no schema for a sequence, so this describes one event of the stream."""
    text = _TEXT | {"contentMediaType": "application/json", "contentSchema": data}
    properties = {
        "id": _TEXT | {"description": "The event's id, for `Last-Event-ID`."},
        "event": {"const": event, "description": "The event's name."},
        "data": text | {"description": "The event's content, as JSON."},
    }
    return {"type": "object", "required": ["event", "data"], "properties": properties}


def _list_json_result_types(route: Route) -> list[Any]:
    result = route.result_type
    if isinstance(result, UnionType):  # msgspec describes only tagged unions.
        return list(get_args(result))
    return [] if route.events or result in (type(None), Stream) else [result]


def _build_json_content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _build_union_schema(types: list[Any], schemas: Schemas) -> Json:
    return {"anyOf": [schemas[each] for each in types]} if types[1:] else schemas[types[0]]


def _get_component_name(schema: Json) -> str:
    return str(schema["$ref"]).rpartition("/")[2]
