"""`santi-api reload` and `key`, which call the running server with its operator key."""

import os
from contextlib import ExitStack
from typing import Any

import click

from santi.config.settings import Paths
from santi.ops import address
from santi.ops.options import Options, print_json
from santi_estate.errors import ConflictError, InvalidError, SantiError, UnavailableError
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store, hold_writer_lock, require_estate_file
lazy from santi_contract import http_client

_RELOAD_TIMEOUT_SECONDS = 60  # A changed profile's price lookup is part of the reload.


@click.command(epilog="Example: santi-api reload")
@click.pass_obj
def reload(options: Options) -> None:
    """Apply the config file and .env to the running server. Exits 1 if nothing was applied."""
    try:
        # Only the paths: the server validates the rest, in an environment that may differ.
        paths = options.load_paths()
    except InvalidError as error:
        raise InvalidError(f"The settings were not reloaded: {error}") from None
    if address.find_url(paths) is None:
        raise UnavailableError(
            f"No server is running on the estate {paths.database}. Start it with `santi-api up`. "
            "If you changed [paths] or SANTI_HOME, restart the server instead."
        )
    result = _post_to_server(paths, "/reload", _RELOAD_TIMEOUT_SECONDS)
    print_json(result)
    if names := result["restart_required"]:
        click.echo(f"Restart the server to apply {', '.join(names)}.", err=True)


@click.command(epilog='Example: export SANTI_API_KEY="$(santi-api key)"')
@click.option("--rotate", is_flag=True, help="Replace the key first. The old one stops working.")
@click.pass_obj
def key(options: Options, rotate: bool) -> None:
    """Print the operator key, which authenticates to the management API from any host."""
    paths = options.load_paths()
    if rotate:
        _rotate_key(paths)
    click.echo(custody.read_operator_key(paths.database, paths.sudo))
    if rotate and os.environ.get("SANTI_API_KEY"):
        click.echo(
            "SANTI_API_KEY is set, and a rotation cannot change it. Update it wherever it is "
            'defined. In a shell: export SANTI_API_KEY="$(santi-api key)"',
            err=True,
        )


def _rotate_key(paths: Paths) -> None:
    """The estate has one writer, so a running server is called over HTTP."""
    require_estate_file(paths.database)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_writer_lock(paths.database))
        except ConflictError:
            _post_to_server(paths, "/operator-key/rotate")
        else:
            store = stack.enter_context(Store(paths.database))
            custody.verify_custody(store, paths.sudo)
            store.write(custody.rotate_operator_key)


def _post_to_server(paths: Paths, path: str, wait_seconds: float = 0) -> Any:
    try:
        return address.create_client(paths).request_json("POST", path, wait_seconds=wait_seconds)
    except http_client.CommandError as error:
        raise SantiError(str(error)) from None
