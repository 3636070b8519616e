"""`santi acp`: an Agent Client Protocol agent that is a client of the HTTP API."""
