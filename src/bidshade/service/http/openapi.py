"""The OpenAPI document, generated from the routes and their msgspec types."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec

from bidshade.service.http.routes import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, NOTICE_PATHS, HttpRoute
from bidshade.service.http.schemas import Refusal

_ERROR_DESCRIPTIONS = {
    400: "The request is invalid",
    401: "The API key is missing or wrong",
    403: "A cross-site browser request was rejected",
    404: "The id was not issued by this service",
    408: "The request body was incomplete",
    409: "The request conflicts with the current state",
    410: "The id has expired",
    413: "The request body is too large",
    415: "The content encoding is not supported",
    431: "The URL and headers are too large",
    503: "The request cannot be stored now; retry it",
}


def build_openapi_document(routes: Mapping[tuple[str, str], HttpRoute]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document for `routes`, which are keyed by (method, path)."""
    route_types = (kind for route in routes.values() for kind in (route.body_type, route.response_type) if kind)
    types = [*dict.fromkeys([Refusal, *route_types])]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    components["Envelope"]["properties"]["response"] = {
        "type": ["object", "null"],
        "description": "An OpenRTB BidResponse, or null if there is no bid",
    }

    def build_content(kind: Any, media_type: str = JSON_MEDIA_TYPE) -> dict[str, Any]:
        return {"content": {media_type.partition(";")[0]: {"schema": schemas[kind]}}}

    paths: dict[str, dict[str, Any]] = {}
    for (method, path), route in routes.items():
        responses = {
            str(status): {"description": text, **build_content(Refusal)} for status, text in _ERROR_DESCRIPTIONS.items()
        }
        responses["200"] = {"description": route.summary, **build_content(route.response_type, route.media_type)}
        operation: dict[str, Any] = {"summary": route.summary, "responses": responses}
        if route.body_type:
            is_struct = isinstance(route.body_type, type)
            is_required = not is_struct or any(field.required for field in msgspec.structs.fields(route.body_type))
            operation["requestBody"] = {"required": is_required, **build_content(route.body_type)}
        elif route.accepts_file:
            operation["requestBody"] = {"required": True, **build_content(str, BINARY_MEDIA_TYPE)}
        if route.is_public:
            operation["security"] = []
        if path in NOTICE_PATHS:
            operation["parameters"] = [
                {"name": name, "in": "query", "required": name == "id", "schema": {"type": "string"}}
                for name in ("id", "price", "min_to_win", "loss", "multiplier", "submitted_price")
            ]
        elif route.query_types:
            count_schema = {"type": "integer", "minimum": 0, "maximum": 999_999_999}
            operation["parameters"] = [
                {"name": name, "in": "query", "schema": count_schema if kind is int else {"type": "string"}}
                for name, kind in route.query_types.items()
            ]
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "bidshade", "version": version("bidshade")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
