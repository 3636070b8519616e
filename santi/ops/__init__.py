"""The `santi-api` program: bootstrap, serve and local operations."""
