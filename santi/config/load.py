"""Build `Settings` from flags, the environment, `santi.toml` and the defaults, in that order."""

import io
import re
import tomllib
import unicodedata
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream
from msgspec.structs import replace

from santi.config import credentials, mcp, profiles
from santi.config.reader import SettingsReader
from santi.config.settings import DERIVED_FIELDS, Backup, Capability, Origin, Paths, Settings
from santi.config.values import resolve_path
from santi_estate.errors import InvalidError

CLAIM_LIMITS_BYTES = {"issuer": 256, "audience": 256, "key_id": 128}


def load_settings(
    environ: Mapping[str, str],
    *,
    config: Path | None = None,
    provider: str | None = None,
    dotenv_credentials: tuple[str, ...] = (),
) -> Settings:
    """Raise `InvalidError` for an invalid setting, but not for the lack of a usable provider."""
    home, file, document = _read_document(environ, config)
    document["providers"] = profiles.add_builtin_profiles(document.get("providers", {}), environ)

    reader = SettingsReader(file, environ)
    values = reader.read_fields(
        Settings, document, (), derived=DERIVED_FIELDS, skipped=("paths", "backup")
    )
    paths = _read_paths(reader, document, home)
    values["backup"] = _read_backup(reader, document, home, paths)
    reader.reject_unknown_variables(also_known=("SANTI_HOME", "SANTI_CONFIG"))

    if provider:
        values["provider"] = provider
    origin = Origin(
        file=file,
        unset=reader.unset,
        secret_references=tuple(reader.secret_references),
        dotenv_credentials=dotenv_credentials,
    )
    settings = Settings(home=home, origin=origin, paths=paths, **values)
    if "provider" not in values:
        settings = replace(settings, provider=profiles.select_default_provider(settings))
    profiles.check_profiles(settings.providers, reader.format_location)
    for name, server in settings.mcp.items():
        mcp.check_server(name, server, environ, reader.format_location(("mcp", name)))
    if settings.capability:
        _check_claims(settings.capability, reader)
    return settings


def load_paths(environ: Mapping[str, str], config: Path | None) -> Paths:
    """Return `[paths]`, without validating any other setting."""
    home, file, document = _read_document(environ, config)
    return _read_paths(SettingsReader(file, environ), document, home)


def load_dotenv(cwd: Path, environ: MutableMapping[str, str]) -> tuple[str, ...]:
    """Update `environ` from `cwd/.env`, or on an error leave it unchanged. `$` is not expanded.

    Return the credentials in the file.
    """
    file = cwd / ".env"
    # A directory named .env is a virtual environment.
    text = None if file.is_dir() else _read_text(file)
    assignments = []
    for name, value, original, error in parse_stream(io.StringIO(text or "")):
        if name is None and not error:
            continue
        if value is None or "\0" in value or not name or not re.fullmatch(r"(?!\d)[\w.]+", name):
            # The parser's line number is that of the first blank line before the entry.
            blank = original.string.removesuffix(original.string.lstrip())
            line = original.line + blank.count("\n")
            raise InvalidError(f"{file}, line {line}: write NAME=value, and close any quote")
        assignments.append((name, value))
    environ.update(assignments)
    return tuple(credentials.find_dotenv_credentials(text or "", assignments))


def _read_document(
    environ: Mapping[str, str], config: Path | None
) -> tuple[Path, Path, dict[str, Any]]:
    """Return the home, the config file's path and its content."""
    home = _read_path_variable(environ, "SANTI_HOME") or resolve_path(
        "~/.santi", environ, "SANTI_HOME"
    )
    if config:
        explicit_file: Path | None = resolve_path(str(config), environ, "--config")
    else:
        explicit_file = _read_path_variable(environ, "SANTI_CONFIG")
    file = explicit_file or home / "santi.toml"
    return home, file, _read_toml(file, required=explicit_file is not None)


def _read_paths(reader: SettingsReader, document: dict[str, Any], home: Path) -> Paths:
    paths = reader.read_fields(Paths, document.get("paths"), ("paths",))
    runtime_root = paths.setdefault("runtime_root", home / "runtime")
    paths.setdefault("database", runtime_root / "db")
    paths.setdefault("execution_root", home / "execution")
    return Paths(**paths)


def _read_backup(
    reader: SettingsReader, document: dict[str, Any], home: Path, paths: Paths
) -> Backup | None:
    """An empty `[backup]` table enables backups too."""
    values = reader.read_fields(Backup, document.get("backup"), ("backup",))
    if not values and "backup" not in document:
        return None
    directory = values.setdefault("directory", home / "backups").resolve()
    location = reader.format_location(("backup", "directory"))
    for root in (paths.runtime_root, paths.execution_root):
        if directory.is_relative_to(root.resolve()):
            raise InvalidError(f"{location} is inside {root}; choose a directory outside it")
    for root in (home, Path.home()):
        if root.resolve().is_relative_to(directory):
            raise InvalidError(
                f"{location} contains {root}, and the sandbox would deny all of it; "
                "choose a directory that holds only backups"
            )
    return Backup(**values)


def _read_path_variable(environ: Mapping[str, str], name: str) -> Path | None:
    text = environ.get(name, "").strip()
    return resolve_path(text, environ, name) if text else None


def _read_toml(file: Path, *, required: bool) -> dict[str, Any]:
    text = _read_text(file)
    if text is None:
        if required:
            raise InvalidError(
                f"{file} does not exist: copy santi.example.toml there, "
                "or correct --config or SANTI_CONFIG"
            )
        return {}
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InvalidError(
            f"{file} is not valid TOML: {_describe_toml_error(str(error), text)}"
        ) from None
    except RecursionError:
        raise InvalidError(f"{file} is nested too deeply") from None


def _describe_toml_error(reason: str, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    if position := re.search(r"line (\d+), column (\d+)", reason):
        line, column = map(int, position.groups())
        character = "".join(lines[line - 1 : line])[column - 1 : column]
        # Pasted text can contain curly quotes and no-break spaces, which look like ASCII.
        if not character.isascii() and not character.isalnum():
            return f"{reason}; retype the {unicodedata.name(character, 'character').lower()} there"
    return reason.replace("end of document", f"line {len(lines)}, the end")


def _read_text(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"{file}, line {line}: not UTF-8; save the file as UTF-8") from None


def _check_claims(capability: Capability, reader: SettingsReader) -> None:
    for key, limit in CLAIM_LIMITS_BYTES.items():
        if len(getattr(capability, key).encode(errors="replace")) > limit:
            raise InvalidError(
                f"{reader.format_location(('capability', key))} must be at most {limit} bytes"
            )
