"""Read-only commands: `provider`, `export-openapi` and `capability`."""

import click
import msgspec

from santi.config.profiles import require_usable_profile
from santi.ops.options import Options, print_json
from santi_estate.errors import InvalidError
lazy from santi.http.routes.service import get_openapi_document
lazy from santi.security.capability import CapabilitySigner


@click.command(epilog="Example: santi-api --provider ollama provider")
@click.pass_obj
def provider(options: Options) -> None:
    """Print the provider profile in use. Exits 3 if no model is configured."""
    name = options.settings.provider
    profile = require_usable_profile(options.settings, name)
    print_json({"provider": name, "kind": profile.kind, "model": profile.model})


@click.command("export-openapi", epilog="Example: santi-api export-openapi > openapi.json")
def export_openapi() -> None:
    """Print the OpenAPI document."""
    print_json(get_openapi_document())


@click.group(epilog="Example: santi-api capability public")
def capability() -> None:
    """The authority that signs runtime capabilities."""


@capability.command(epilog="Example: santi-api capability public")
@click.pass_obj
def public(options: Options) -> None:
    """Print the key id and the public key, for downstreams to trust."""
    if options.settings.capability is None:
        raise InvalidError(
            "No capability authority is configured. Set SANTI_CAPABILITY_ISSUER, _AUDIENCE, "
            "_KEY_ID and _PRIVATE_KEY, or [capability] in santi.toml."
        )
    click.echo(
        msgspec.json.encode(CapabilitySigner(options.settings.capability).export_public_key())
    )
