"""The one-way transition from the original santi's SQLite store, at schema version 39."""
