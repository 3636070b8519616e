"""The built-in provider profiles, and the validation of all profiles."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from santi.config.settings import Profile, Settings
from santi.config.values import find_closest_match
from santi_estate.errors import InvalidError

DEFAULT_MODEL = "gpt-6.2-sol"
OFFLINE = "offline"
OPENAI = "openai"
ANTHROPIC = "anthropic"
ANTHROPIC_KIND = "anthropic_messages"
DEFAULT_ANTHROPIC_MODEL = "claude-sonnet-5-6"
OPENAI_KINDS = ("openai_responses", "chat_completions")
HTTP_KINDS = (*OPENAI_KINDS, ANTHROPIC_KIND)
_OPENAI_VARIABLES = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_MODEL")
_ANTHROPIC_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL")
_DEFAULT_ANTHROPIC_MAX_TOKENS = 32_000
_AZURE_HOST = re.compile(r"\.(?:openai|cognitiveservices|services\.ai)\.azure\.(?:com|us|cn)$")
# The default model's family rejects tools in chat completions. Gateways add a prefix to its name.
_RESPONSES_MODEL = re.compile(rf"(?:^|[/.]){DEFAULT_MODEL.partition('.')[0]}\b")
_UNUSED_KEYS = {
    "openai_responses": ("thinking", "options"),
    "chat_completions": ("summary", "options"),
    ANTHROPIC_KIND: ("summary", "cache_hints"),
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("connection", "content-length", "content-type", "transfer-encoding")
# Request fields that the runtime depends on, and the setting that controls each, if any.
_RESERVED_BODY_FIELDS = {
    **dict.fromkeys(("messages", "input", "system", "instructions", "tools", "stream")),
    **dict.fromkeys(
        ("max_tokens", "max_output_tokens", "max_completion_tokens"), "max_output_tokens"
    ),
    "model": "model",
}


class NoProviderError(InvalidError):
    """No model is configured. A misconfigured model raises plain `InvalidError`."""


def require_usable_profile(settings: Settings, name: str) -> Profile:
    """Return the profile `name`. Raise `InvalidError` if unknown, incomplete or invalid."""
    file = settings.origin.file
    profile = settings.providers.get(name)
    if profile is None:
        raise InvalidError(
            f"there is no provider profile {name!r}; the nearest is "
            f"{find_closest_match(name, settings.providers)!r}. "
            f"Profiles are [providers.NAME] in {file}"
        )
    unset = settings.origin.unset.get(name, {})
    if name == OPENAI and _lacks_credentials(settings, OPENAI):
        raise NoProviderError(
            f"no model is configured: set {unset.get('api_key', 'OPENAI_API_KEY')} (for a "
            "compatible server, OPENAI_BASE_URL and OPENAI_MODEL) or ANTHROPIC_API_KEY, "
            "or select a profile of "
            f"{file} with SANTI_PROVIDER (see santi.example.toml). To try santi without a "
            "model, pass --provider offline"
        )
    if unset:
        missing_variables = ", ".join(f"{variable} (for {key})" for key, variable in unset.items())
        raise InvalidError(
            f"{file}: providers.{name} needs {missing_variables}: set it in the environment or .env"
        )
    if profile.kind in HTTP_KINDS and (error_message := _find_http_profile_error(profile)):
        source = f"{file} or the {name.upper()}_ variables" if name in (OPENAI, ANTHROPIC) else file
        raise InvalidError(f"{source}: providers.{name}.{error_message}")
    return profile


def list_usable_models(settings: Settings) -> dict[str, str]:
    """Return the model of each usable profile, by profile name."""
    models = {}
    for name in settings.providers:
        with suppress(InvalidError):
            models[name] = require_usable_profile(settings, name).model
    return models


def select_default_provider(settings: Settings) -> str:
    """Return the profile to use when `provider` is not set."""
    use_anthropic = (
        _lacks_credentials(settings, OPENAI)
        and settings.providers[ANTHROPIC].kind == ANTHROPIC_KIND
        and not _lacks_credentials(settings, ANTHROPIC)
    )
    return ANTHROPIC if use_anthropic else OPENAI


def get_max_output_tokens(profile: Profile) -> int:
    """Return the output limit that requests carry, or 0. The Messages API requires one."""
    configured_tokens = profile.max_output_tokens or profile.max_tokens or 0
    if configured_tokens or profile.kind != ANTHROPIC_KIND:
        return configured_tokens
    return max(min(_DEFAULT_ANTHROPIC_MAX_TOKENS, profile.context_tokens // 4), 1)


def is_azure_url(url: str) -> bool:
    return bool(_AZURE_HOST.search(parse_host(url)))


def add_builtin_profiles(tables: Any, environ: Mapping[str, str]) -> Any:
    """Return the unvalidated `[providers]` `tables` with the built-in profiles added."""
    if not isinstance(tables, dict):
        return tables
    openai = tables.get(OPENAI, {"kind": _choose_openai_kind(environ)})
    if isinstance(openai, dict) and openai.get("kind") in OPENAI_KINDS:
        openai = _apply_vendor_variables(openai, environ, _OPENAI_VARIABLES, DEFAULT_MODEL)
    anthropic_kind = environ.get("SANTI_PROVIDERS_ANTHROPIC_KIND", "").strip() or ANTHROPIC_KIND
    anthropic = tables.get(ANTHROPIC, {"kind": anthropic_kind})
    if isinstance(anthropic, dict) and anthropic.get("kind") == ANTHROPIC_KIND:
        anthropic = _apply_vendor_variables(
            anthropic, environ, _ANTHROPIC_VARIABLES, DEFAULT_ANTHROPIC_MODEL
        )
    return {OFFLINE: {"kind": OFFLINE}} | tables | {OPENAI: openai, ANTHROPIC: anthropic}


def check_profiles(
    profiles: Mapping[str, Profile], format_location: Callable[[tuple[str, ...]], str]
) -> None:
    if profiles[OFFLINE].kind != OFFLINE:
        raise InvalidError(
            f"{format_location(('providers', OFFLINE, 'kind'))}: that profile's name is reserved"
        )
    online_names = [name for name, profile in profiles.items() if profile.kind != OFFLINE]
    for name, profile in profiles.items():
        location = format_location(("providers", name, "fallback"))
        for fallback_name in profile.fallback:
            if fallback_name not in profiles:
                raise InvalidError(
                    f"{location} names no profile {fallback_name!r}; "
                    f"the nearest is {find_closest_match(fallback_name, online_names)!r}"
                )
            if fallback_name not in online_names:
                raise InvalidError(
                    f"{location}: offline is never a fallback; remove {fallback_name!r}"
                )


def _lacks_credentials(settings: Settings, name: str) -> bool:
    profile = settings.providers[name]
    keyless = profile.kind in HTTP_KINDS and not profile.api_key and not profile.base_url
    return keyless or "api_key" in settings.origin.unset.get(name, {})


def _choose_openai_kind(environ: Mapping[str, str]) -> str:
    """Every compatible server has chat completions; only some have the Responses API."""

    def get_setting(key: str) -> str:
        variables = (f"SANTI_PROVIDERS_OPENAI_{key}", f"OPENAI_{key}")
        return next(filter(None, (environ.get(each, "").strip() for each in variables)), "")

    base_url = get_setting("BASE_URL")
    if "/openai/deployments/" in base_url:  # Azure's per-deployment URLs have no Responses API.
        return "chat_completions"
    # An http:// URL without a model name is typically a local server, which ignores the name.
    model = get_setting("MODEL") or ("" if base_url.startswith("http://") else DEFAULT_MODEL)
    use_responses = (
        not base_url
        or parse_host(base_url).endswith(".openai.com")
        or is_azure_url(base_url)
        or _RESPONSES_MODEL.search(model)
    )
    return "openai_responses" if use_responses else "chat_completions"


def _apply_vendor_variables(
    table: dict[str, Any],
    environ: Mapping[str, str],
    variables: tuple[str, str, str],
    default_model: str,
) -> dict[str, Any]:
    def build_reference(variable: str) -> str:
        return f"env://{variable}" if environ.get(variable, "").strip() else ""

    key_variable, url_variable, model_variable = variables
    if table.get("base_url"):
        return table
    filled = table | {
        "model": table.get("model") or build_reference(model_variable) or default_model
    }
    # The two variables are a pair: neither is combined with a key or a URL from the file,
    # which would send a key to the wrong server.
    if table.get("api_key", "") in ("", f"env://{key_variable}"):
        filled["api_key"] = build_reference(key_variable)
        filled["base_url"] = build_reference(url_variable)
    return filled


def _find_http_profile_error(profile: Profile) -> str | None:
    if not profile.model:
        return "model is not set"
    for key in _UNUSED_KEYS[profile.kind]:
        if getattr(profile, key):
            return f"{key} does nothing for the kind {profile.kind}; remove it"
    if profile.api_key and not (profile.api_key.isascii() and profile.api_key.isprintable()):
        return "api_key contains a line break or a non-ASCII character; paste it again"
    if error_message := _find_header_error(profile) or _find_extra_body_error(profile):
        return error_message
    if profile.base_url:
        return (
            None if parse_host(profile.base_url) else "base_url must be an http:// or https:// URL"
        )
    if profile.kind == "chat_completions":
        return "base_url is not set"
    return None if profile.api_key else "api_key is not set"


def _find_header_error(profile: Profile) -> str | None:
    for name, value in profile.headers.items():
        if not _HEADER_NAME.fullmatch(name):
            return f"headers has the invalid name {name!r}; use letters, digits and hyphens"
        if name.lower() in _FRAMING_HEADERS:
            return f"headers.{name} is set by santi; remove it"
        if not (value.isascii() and value.isprintable()):
            return f"headers.{name} contains a line break or a non-ASCII character; paste it again"
    return None


def _find_extra_body_error(profile: Profile) -> str | None:
    for field, setting in _RESERVED_BODY_FIELDS.items():
        if field in profile.extra_body:
            remedy = f"use the profile's {setting} instead" if setting else "remove it"
            return f"extra_body.{field} is set by santi; {remedy}"
    return None


def parse_host(url: str) -> str:
    """Return the host name, or "" unless `url` is a well-formed HTTP URL."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and len(url.split()) == 1
    except ValueError:
        return ""
    return (parts.hostname or "") if usable else ""
