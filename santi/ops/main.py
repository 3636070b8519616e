"""The `santi-api` entry point. Each command's module is imported on demand."""

import errno
import gc
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import click

from santi.concurrency.exception_groups import unwrap_error
from santi.config.profiles import NoProviderError
from santi.ops.options import Options
from santi.processes.umask import restrict_server_umask
from santi_contract.lazy_group import LazyGroup
from santi_estate.errors import InvalidError, SantiError

_NO_PROVIDER_EXIT = 3
# An address may become free or be assigned later, so a restart can succeed.
_RETRYABLE_ERRNOS = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
_GC_THRESHOLD = 200_000

_COMMANDS = {
    "audit": "santi.ops.audit:audit",
    "backup": "santi.ops.backup:backup",
    "bootstrap": "santi.ops.bootstrap:bootstrap",
    "capability": "santi.ops.show:capability",
    "doctor": "santi.ops.doctor:doctor",
    "export-openapi": "santi.ops.show:export_openapi",
    "inbox": "santi.ops.inbox:inbox",
    "key": "santi.ops.control:key",
    "provider": "santi.ops.show:provider",
    "reload": "santi.ops.control:reload",
    "serve": "santi.ops.serve:serve",
    "shrink": "santi.ops.backup:shrink",
    "up": "santi.ops.serve:up",
}


class _Program(LazyGroup):
    lazy_commands = _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if command := super().get_command(ctx, cmd_name):
            _add_global_options(command)
        return command


def _add_global_options(command: click.Command) -> None:
    """Add the global options to `command` and its subcommands, so they may follow its name."""
    existing_names = {param.name for param in command.params}
    command.params += [
        option for option in _build_global_options() if option.name not in existing_names
    ]
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _add_global_options(subcommand)


def _build_global_options() -> list[click.Option]:
    def store_value(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if value is not None and param.name:
            setattr(ctx.ensure_object(Options), param.name, value)

    def build_option(flag: str, kind: Any, text: str) -> click.Option:
        return click.Option([flag], type=kind, help=text, callback=store_value, expose_value=False)

    return [
        build_option("--config", click.Path(path_type=Path), "The config file. [SANTI_CONFIG]"),
        build_option("--provider", click.STRING, "The provider profile. [SANTI_PROVIDER]"),
        build_option("--strand", click.STRING, "The strand to act on. [SANTI_STRAND_ID]"),
    ]


@click.group(
    "santi-api",
    cls=_Program,
    invoke_without_command=True,
    params=[*_build_global_options()],
    epilog="Example: santi-api up",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="santi")
@click.pass_context
def program(ctx: click.Context) -> None:
    """Run a santi server and maintain its estate. The default command is serve."""
    ctx.ensure_object(Options).command = ctx.invoked_subcommand or "serve"
    if ctx.invoked_subcommand is None:
        ctx.invoke(resolve_name(_COMMANDS["serve"]))


def main() -> None:
    restrict_server_umask()
    gc.set_threshold(_GC_THRESHOLD)  # High enough that imports trigger no collection.
    options = Options()
    try:
        _check_arguments()
        program(obj=options)
    except* (SantiError, OSError) as group:
        error = unwrap_error(group)
        click.echo(f"santi-api: {error}", err=True)
        status = _get_exit_status(error, options.command)
    sys.exit(status)


def _get_exit_status(error: BaseException, command: str | None) -> int:
    """The systemd unit restarts the server after status 1, but not after the others."""
    if isinstance(error, NoProviderError):
        return _NO_PROVIDER_EXIT
    # The subclasses of `InvalidError` report the estate's state, such as a lock that is held.
    is_config_error = type(error) is InvalidError and command in ("serve", "up")
    is_retryable = getattr(error.__context__, "errno", None) in _RETRYABLE_ERRNOS
    return os.EX_CONFIG if is_config_error and not is_retryable else 1


def _check_arguments() -> None:
    for argument in sys.argv[1:]:
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise InvalidError(
                f"The argument {argument[:80]!r} is not UTF-8. Re-encode it."
            ) from None
