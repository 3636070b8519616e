"""Settings, and how flags, the environment and `santi.toml` combine into them."""
