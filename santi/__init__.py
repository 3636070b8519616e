"""The santi runtime and the `santi-api` program."""
