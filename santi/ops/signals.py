"""How the server reacts to signals. No signal that a user may send ends it abruptly."""

import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import trio

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGXCPU, signal.SIGPWR)
# The default action of each is to terminate the process.
_LOGGED_SIGNALS = (
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGVTALRM,
    signal.SIGPROF,
    signal.SIGIO,
    signal.SIGSTKFLT,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
# Python ignores these two itself, and `subprocess` restores them in a child.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_log = logging.getLogger(__name__)


class SignalPolicy:
    """Create it before start-up, and before any thread, since a thread inherits the signal mask."""

    def __init__(self) -> None:
        is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._stops_with_terminal = not is_nohup and _has_controlling_terminal()
        self._terminal_descriptors = [each for each in (1, 2) if os.isatty(each)]
        # Commands would inherit an ignored or blocked signal, but exec resets a handled one.
        _install_empty_handler(*_LOGGED_SIGNALS)
        self._has_early_hangup = False
        signal.signal(signal.SIGHUP, self._record_hangup)
        for number in signal.valid_signals().difference(_IGNORED_BY_PYTHON):
            if signal.getsignal(number) is signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    @contextmanager
    def handle_signals(self) -> Iterator[Callable[[Callable[[], None]], Awaitable[None]]]:
        """Yield a function that waits for the next request to stop.

        Meanwhile, it calls its argument on each request to reload.
        """
        # Trio hands an unread signal to the earlier handler, which must let the estate close.
        _install_empty_handler(*_STOP_SIGNALS)
        with trio.open_signal_receiver(*_STOP_SIGNALS, signal.SIGHUP, *_LOGGED_SIGNALS) as signals:
            if self._has_early_hangup:  # The files may have changed since start-up read them.
                signal.raise_signal(signal.SIGHUP)
            yield partial(self._wait_for_stop_request, signals)

    def _record_hangup(self, *_: object) -> None:
        self._has_early_hangup = True

    async def _wait_for_stop_request(
        self, signals: AsyncIterator[int], start_reload: Callable[[], None]
    ) -> None:
        """Return on a stop signal, or when the terminal closes."""
        async for number in signals:
            if number in _STOP_SIGNALS:
                return
            if self._stops_with_terminal and not _has_controlling_terminal():
                # The kernel and the shell each send SIGHUP, which must not count as two requests.
                self._stops_with_terminal = False
                self._redirect_terminal_output()
                return
            if number == signal.SIGHUP:
                start_reload()
                continue
            _log.warning(
                "Ignored signal %d (%s). SIGTERM stops the server, and SIGHUP reloads settings.",
                number,
                signal.strsignal(number),
            )

    def _redirect_terminal_output(self) -> None:
        """Writes to a closed terminal fail with EIO, which would make the exit status 120."""
        with open(os.devnull, "wb") as null_device:
            for descriptor in self._terminal_descriptors:
                os.dup2(null_device.fileno(), descriptor)


def _install_empty_handler(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: None)


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
