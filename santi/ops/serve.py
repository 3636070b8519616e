"""`santi-api serve` and `up`: the server's lifecycle from start-up to shutdown."""

import logging
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

import click
import trio

from santi.boot import run_runtime
from santi.config.holder import SettingsHolder
from santi.config.profiles import OFFLINE, require_usable_profile
from santi.files.trees import make_directories
from santi.http.server import listener as http
from santi.ops import address, rescue
from santi.ops.backup_schedule import BackupScheduler
from santi.ops.bootstrap import bootstrap_home, is_sqlite
from santi.ops.gc_policy import GcPolicy
from santi.ops.logs import LogFormatter
from santi.ops.options import Options
from santi.ops.signals import SignalPolicy
from santi.processes.file_limit import raise_server_file_limit
from santi.processes.pidfd import require_pidfd_support
from santi.runtime import Runtime
from santi.sandbox.service import UNAVAILABLE_REMEDY
from santi.security.secrets import collect_secrets
from santi_estate.errors import SantiError
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store, hold_writer_lock, require_estate_file

_log = logging.getLogger(__name__)


@click.command(epilog="Example: santi-api --provider ollama serve")
@click.pass_obj
def serve(options: Options) -> None:
    """Serve an estate that has been bootstrapped."""
    _start_server(options, bootstrap=False)


@click.command(epilog="Example: OPENAI_API_KEY=sk-... santi-api up")
@click.pass_obj
def up(options: Options) -> None:
    """Bootstrap, then serve."""
    _start_server(options, bootstrap=True)


def _start_server(options: Options, *, bootstrap: bool) -> None:
    signal_policy = SignalPolicy()
    settings = options.settings
    require_pidfd_support()
    require_usable_profile(settings, settings.provider)
    database = settings.paths.database
    if bootstrap and (not database.exists() or is_sqlite(database)):
        custody.reject_lost_estate(database, settings.paths.sudo)
        bootstrap_home(settings)
    require_estate_file(database)
    make_directories(settings.paths.execution_root)
    log = LogFormatter(collect_secrets(settings, os.environ), terminal=sys.stderr.isatty())
    log.configure_logging(settings.server.log_level)
    raise_server_file_limit()
    with (
        hold_writer_lock(database),
        Store(database) as store,
        http.bind_socket(settings.listen) as listener,
        address.publish_url(settings.paths, http.format_url(listener, reachable=True)),
    ):
        trio.run(_run_server, options, store, listener, log, signal_policy)


async def _run_server(
    options: Options,
    store: Store,
    listener: socket.socket,
    log: LogFormatter,
    signal_policy: SignalPolicy,
) -> None:
    """The committer outlives HTTP, which outlives the turns: their shells call the API."""
    settings, url = options.settings, http.format_url(listener, reachable=True)
    runtime = Runtime(settings, store, url, source=options.source)
    log.replace_secrets(runtime.secrets)
    turns_ended = trio.Event()
    with (
        closing(runtime.sandbox.start()),
        rescue.rescue_on_loss(store, runtime.estate.loss, settings.paths),
        signal_policy.handle_signals() as receive_signals,
    ):
        async with trio.open_nursery() as committer_nursery:
            committer_nursery.start_soon(
                _commit_until_cancelled, runtime, committer_scope := trio.CancelScope()
            )
            try:
                async with trio.open_nursery() as http_nursery:
                    async with trio.open_nursery() as runtime_nursery:
                        runtime_nursery.start_soon(
                            rescue.cancel_on_loss, runtime.estate.loss, runtime_nursery.cancel_scope
                        )
                        await runtime_nursery.start(run_runtime, runtime)
                        await http_nursery.start(http.serve, runtime, listener, turns_ended.wait)
                        trio.lowlevel.add_instrument(GcPolicy())
                        _print_startup_message(runtime, listener)
                        await _run_until_drained(runtime, log, receive_signals)
                        runtime_nursery.cancel_scope.cancel()
                    turns_ended.set()
            finally:
                committer_scope.cancel()


async def _run_until_drained(
    runtime: Runtime,
    log: LogFormatter,
    receive_signals: Callable[[Callable[[], None]], Awaitable[None]],
) -> None:
    """Handle reloads and take backups, until a stop request has arrived and turns have drained."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_follow_log_level, runtime.settings_holder, log)
        nursery.start_soon(BackupScheduler(runtime.estate, runtime.settings_holder).run)
        start_reload = partial(nursery.start_soon, _reload_settings, runtime)
        await receive_signals(start_reload)
        await _drain_turns(runtime, partial(receive_signals, start_reload))
        nursery.cancel_scope.cancel()


async def _reload_settings(runtime: Runtime) -> None:
    try:
        with suppress(SantiError):  # The reloader has logged it.
            await runtime.reloader.reload_settings()
    except Exception:
        _log.exception("The reload failed on an internal error.")


async def _follow_log_level(holder: SettingsHolder, log: LogFormatter) -> None:
    while True:
        settings = holder.current
        log.set_level(settings.server.log_level)
        await holder.wait_for_swap(settings)


async def _commit_until_cancelled(runtime: Runtime, scope: trio.CancelScope) -> None:
    with scope:
        await runtime.estate.run()


def _print_startup_message(runtime: Runtime, listener: socket.socket) -> None:
    click.echo(f"santi-api listening on {http.format_url(listener)}")
    click.echo(f"The console is at {http.format_url(listener, reachable=True)}/")
    if reason := runtime.sandbox.support.unavailable_reason:
        click.echo(f"The sandbox is unavailable. {reason} {UNAVAILABLE_REMEDY}")
    if runtime.settings.provider == OFFLINE:
        click.echo(
            "No model is configured, so the offline provider answers: a message such as "
            "'$ ls' runs as a shell call. Set OPENAI_API_KEY or ANTHROPIC_API_KEY "
            "to use a model."
        )


async def _drain_turns(
    runtime: Runtime, wait_for_stop_request: Callable[[], Awaitable[None]]
) -> None:
    """Wait for running turns, until `server.grace` expires or a second stop signal arrives."""
    grace = runtime.settings.server.grace
    if running := len(runtime.scheduler.running_turns):
        _log.warning("Giving %d turns up to %g s. Signal again to skip.", running, grace)
    with trio.move_on_after(grace):
        async with trio.open_nursery() as nursery:

            async def cancel_on_signal() -> None:
                await wait_for_stop_request()
                nursery.cancel_scope.cancel()

            nursery.start_soon(cancel_on_signal)
            await runtime.scheduler.drain_turns()
            nursery.cancel_scope.cancel()
