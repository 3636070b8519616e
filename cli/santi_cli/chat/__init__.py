"""`santi chat`: the only part of the CLI that imports rich and prompt-toolkit."""
