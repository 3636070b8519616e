"""The global options, settings and JSON output that all `santi-api` commands share."""

import os
from functools import cached_property
from pathlib import Path

import click
import msgspec

from santi.config.load import load_paths
from santi.config.settings import Paths, Settings
from santi.config.source import SettingsSource


class Options:
    command: str | None = None
    config: Path | None = None
    provider: str | None = None
    strand: str | None = None

    @cached_property
    def source(self) -> SettingsSource:
        return SettingsSource(self.config, self.provider)

    @cached_property
    def settings(self) -> Settings:
        return self.source.load_initial_settings()

    def load_paths(self) -> Paths:
        self.source  # noqa: B018  It loads .env.
        return load_paths(os.environ, self.config)

    @property
    def strand_id(self) -> str | None:
        self.settings  # noqa: B018  It loads .env.
        return (os.environ.get("SANTI_STRAND_ID") or None) if self.strand is None else self.strand


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
