"""`santi acp`."""

import os
import stat
lazy from importlib.util import find_spec

import click

from santi_cli.framework import Session, define_command
from santi_contract.http_client import CommandError
lazy from santi_cli.acp.agent import serve_stdio


@define_command("acp", example="santi acp\nsanti acp --soul soul_default")
@click.pass_obj
def command(session: Session) -> None:
    """Serve the Agent Client Protocol on stdin and stdout, for an editor such as Zed.

    Each session is a strand in the editor's directory.
    """
    if find_spec("acp") is None:
        raise CommandError(
            "`santi acp` needs the `acp` extra. Run pip install 'santi[acp]', or in a checkout "
            "pip install -e '.[acp]'."
        )
    if not all(stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) for fd in (0, 1)):
        raise click.UsageError(
            "stdin and stdout must be pipes. Set `santi acp` as your editor's agent command."
        )
    api_key = session.client.headers.get("Authorization", "").removeprefix("Bearer ")
    serve_stdio(session.client.base_url, api_key, session.resolve_soul())
