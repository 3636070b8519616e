"""Full-text search: SQLite projections of the estate, which can be deleted at any time."""
