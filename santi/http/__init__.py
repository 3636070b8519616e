"""The HTTP API: routes, access, event streams and OpenAPI."""
