"""Tools from MCP servers. Only `sdk`, `stdio` and `remote` import the SDK, which is an extra."""
