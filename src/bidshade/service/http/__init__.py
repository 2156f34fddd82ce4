"""The HTTP server: routes, request validation, schemas, the OpenAPI document and the dashboard."""
