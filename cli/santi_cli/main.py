"""The `santi` program."""

import os
import sys
from typing import Any

import click

from santi_cli.framework import Group, Session
from santi_cli.output import print_stderr
from santi_contract.http_client import CommandError

# Maps each command name to its module in `santi_cli.commands`.
COMMANDS = {
    "acp": "acp",
    "ask": "ask",
    "chat": "chat",
    "compact": "compact",
    "completion": "completion",
    "downstream": "downstream",
    "effect": "effect",
    "env": "env",
    "errors": "errors",
    "health": "health",
    "job": "job",
    "mail": "mail",
    "object": "objects",
    "receipt": "receipt",
    "schedule": "schedule",
    "search": "search",
    "soul": "soul",
    "strand": "strand",
    "telegram": "telegram",
    "turn": "turn",
    "usage": "usage",
    "webhook": "webhook",
}

_EXAMPLE = """\
santi ask "hello"
santi strand list
santi chat"""


def main() -> None:
    # Python sets a closed stream to None. A write-only stdin makes reads fail, not return EOF.
    sys.stdin = sys.stdin or open(os.open(os.devnull, os.O_WRONLY))  # noqa: SIM115
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        setattr(sys, name, stream)
    try:
        build_root_group().main(prog_name="santi", obj=Session())
    except CommandError as failure:
        print_stderr(f"santi: {failure}")
        sys.exit(failure.exit_code)
    except OSError as error:  # Excludes a broken pipe, on which click exits silently.
        print_stderr(f"santi: Cannot read the input or write the output: {error.strerror}.")
        os._exit(1)  # `sys.exit` would try to flush stdout again.


def build_root_group() -> Group:
    root = _RootGroup(
        "santi",
        help="Client for a santi server.\n\nExit status: 0 success, 1 rejected or failed, 2 usage, "
        "3 server unreachable.",
        example=_EXAMPLE,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    root.set_lazy_commands(COMMANDS)
    return click.version_option(package_name="santi")(root)


class _RootGroup(Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # click would exit with 1, the status of a failure.
