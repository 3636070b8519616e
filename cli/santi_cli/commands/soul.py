"""`santi soul`."""

import os
import re
from typing import IO

import click

from santi_cli.framework import Session, create_group, limit_option
from santi_cli.inputs import (
    build_patch_body,
    directory_option,
    name_option,
    provider_option,
    read_text_option,
)
from santi_cli.output import Columns, print_json
from santi_cli.time_format import format_local_time
from santi_contract.http_client import build_path

_COLUMNS: Columns = {
    "name": lambda soul: "[deleting]" if soul["deleting"] else soul["name"],
    "id": "id",
    "provider": "provider",
    "daily tokens": "daily_tokens",
    "daily cost": "daily_cost_usd",
    "approvals": "approvals",
    "sandbox": "sandbox",
    "created": lambda soul: format_local_time(soul["created"]),
}

command = create_group(
    "soul", "Souls: agents, each with a memory of its own.", example="santi soul list"
)
command.set_lazy_commands({"delete": "soul_delete"})


@command.command(
    "create", example='santi soul create --name builder --memory "You look after the build."'
)
@name_option
@click.option("--memory", help="The initial content of its MEMORY.md.")
@click.option("--memory-file", type=click.File("rb"), help="The same from a file, or - for stdin.")
@click.pass_obj
def create_soul(
    session: Session, name: str | None, memory: str | None, memory_file: IO[bytes] | None
) -> None:
    """Create a soul."""
    memory = read_text_option("--memory", memory, memory_file)
    print_json(
        session.client.post(
            "/souls", {"name": None if name == "default" else name, "memory": memory}
        )
    )


@command.command("list", example="santi soul list")
@limit_option
@click.pass_obj
def list_souls(session: Session, limit: int) -> None:
    """List the souls."""
    session.print_list("/souls", _COLUMNS, limit)


@command.command("get", example="santi soul get soul_default")
@click.argument("soul", required=False)
@click.pass_obj
def get_soul(session: Session, soul: str | None) -> None:
    """Show a soul."""
    print_json(session.client.get(build_path("souls", session.resolve_soul(soul))))


@command.command("set", example="santi soul set soul_default --daily-tokens 2000000 --approvals on")
@click.argument("soul", required=False)
@name_option
@provider_option
@click.option("--daily-tokens", metavar="N", help="Pause after N tokens in a UTC day, or `none`.")
@click.option("--daily-cost", metavar="USD", help="Pause after this cost in a UTC day, or `none`.")
@click.option("--approvals", type=click.Choice(["on", "off"]), help="Hold tool calls for review.")
@click.option(
    "--sandbox", type=click.Choice(["workspace", "isolated", "off"]), help="Its confinement."
)
@click.option("--readable-path", multiple=True, help="Also readable. Repeat it, or give `none`.")
@click.option("--writable-path", multiple=True, help="Also writable. Repeat it, or give `none`.")
@click.option("--tools", metavar="NAME,...", help="The only tools it may call, `all` or `none`.")
@directory_option
@click.pass_obj
def set_soul(
    session: Session,
    soul: str | None,
    name: str | None,
    provider: str | None,
    daily_tokens: str | None,
    daily_cost: str | None,
    approvals: str | None,
    sandbox: str | None,
    readable_path: tuple[str, ...],
    writable_path: tuple[str, ...],
    tools: str | None,
    directory: str | None,
) -> None:
    """Change a soul's name, provider, daily caps, approvals or sandbox."""
    body = build_patch_body(
        name=name,
        provider=provider,
        directory=directory,
        daily_tokens=daily_tokens,
        daily_cost=daily_cost,
        approvals=approvals,
        sandbox=sandbox,
        readable_path=next(iter(readable_path), None),
        writable_path=next(iter(writable_path), None),
        tools=tools,
    )
    for option, paths in (("readable_path", readable_path), ("writable_path", writable_path)):
        if paths:
            del body[option]
            body[f"{option}s"] = [
                os.path.abspath(os.path.expanduser(path))
                for path in paths
                if path not in ("none", "default")
            ]
    if tools is not None:
        names = [each for each in tools.replace(",", " ").split() if each != "none"]
        body["tools"] = None if tools in ("all", "default") else names
    if daily_cost is not None:
        del body["daily_cost"]
        body["daily_cost_usd"] = _parse_daily_cost(daily_cost)
    if daily_tokens in ("none", "default"):
        body["daily_tokens"] = None
    elif daily_tokens is not None:
        if not daily_tokens.isdecimal():
            raise click.UsageError("--daily-tokens takes a non-negative integer, or `none`.")
        body["daily_tokens"] = int(daily_tokens)
    print_json(
        session.client.request_json("PATCH", build_path("souls", session.resolve_soul(soul)), body)
    )


def _parse_daily_cost(text: str) -> float | None:
    if text in ("none", "default"):
        return None
    if not (match := re.fullmatch(r"\$?(\d{1,9}(\.\d*)?|\.\d+)", text.strip())):
        raise click.UsageError("--daily-cost takes an amount in USD, such as 2.50, or `none`.")
    return float(match[1])
