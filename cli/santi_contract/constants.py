"""Constants that the server and the CLI must agree on."""

# Maps each accepted image MIME type to the pattern of its magic bytes.
IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}
SCOPE_KINDS = ("runtime", "soul", "strand", "job", "effect", "provider", "mcp", "mail")
# The timeline notice that follows a truncated reply, by the provider's finish reason.
TRUNCATION_NOTICES = {
    "length": "The reply above was cut off at the model's output limit.",
    "filtered": "The reply above was cut off by the provider's content filter.",
}
