"""The inputs of a process's settings, which a reload reads again."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from santi.config.load import load_dotenv, load_settings
from santi.config.settings import Settings

_RESTART_SECTIONS = ("paths", "listen")


class Candidate(NamedTuple):
    """The result of reading the files again. It has not been applied."""

    settings: Settings
    environ: dict[str, str]
    restart_required: list[str]  # The changed keys and variables that keep their current values.


class SettingsSource:
    """`config` and `provider` are the command's flags. Creating one loads `.env`."""

    def __init__(self, config: Path | None = None, provider: str | None = None) -> None:
        self._config, self._provider, self._directory = config, provider, Path.cwd()
        dotenv: dict[str, str] = {}
        self._initial_credentials = load_dotenv(self._directory, dotenv)
        # An inherited variable with the file's value came from the file, as with systemd's
        # EnvironmentFile, so it must not outlive its line.
        self._inherited = {
            name: value for name, value in os.environ.items() if dotenv.get(name) != value
        }
        os.environ.update(dotenv)

    def load_initial_settings(self) -> Settings:
        return self._load_settings(dict(os.environ), self._initial_credentials)

    def load_candidate(self, current: Settings, fixed_variables: Collection[str]) -> Candidate:
        """Read `.env` and the config file, with no side effect. Raises `InvalidError`. Blocking."""
        environ = dict(self._inherited)
        credentials = load_dotenv(self._directory, environ)
        changed = [name for name in fixed_variables if environ.get(name) != os.environ.get(name)]
        for name in changed:
            environ.pop(name, None)
            if name in os.environ:
                environ[name] = os.environ[name]
        settings = self._load_settings(environ, credentials)
        for section in _RESTART_SECTIONS:
            old, new = getattr(current, section), getattr(settings, section)
            changed += [
                f"{section}.{key}"
                for key in old.__struct_fields__
                if getattr(old, key) != getattr(new, key)
            ]
            settings = structs.replace(settings, **{section: old})
        return Candidate(settings, environ, sorted(changed))

    def _load_settings(self, environ: dict[str, str], credentials: tuple[str, ...]) -> Settings:
        return load_settings(
            environ, config=self._config, provider=self._provider, dotenv_credentials=credentials
        )
