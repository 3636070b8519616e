"""No signal that a user may send ends the server abruptly."""

import os
import re
import signal
import sys

import pytest

from tests.support.model import build_shell_reply
from tests.support.server import BIN_DIRECTORY, Server, is_running, wait_until

NO_GRACE = "[server]\ngrace = 0\n"


def build_command(setup_code):
    """Return a command that runs `setup_code` and then execs the server."""
    code = f"import os, signal, sys\n{setup_code}\nos.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code, BIN_DIRECTORY / "santi-api", "up"]


def start_long_command(server, model):
    """Return its pid."""
    pid_file = server.home / "execution/command.pid"
    model.queue_replies(build_shell_reply(f"echo $$ > {pid_file}; exec sleep 40"))
    server.send(server.create_strand(), "go")
    return int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the command"))


def test_sighup_and_user_signals_leave_server_running(server, model):
    pid = start_long_command(server, model)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGRTMIN):
        server.process.send_signal(number)
        message = "Reloaded" if number == signal.SIGHUP else f"Ignored signal {number:d} "
        wait_until(lambda text=message: text in server.log or server.process.poll() is not None)
        assert server.process.poll() is None
    assert server.get("/health")["ok"] and is_running(pid)


def test_sighup_during_startup_reloads_once_server_runs(serve):
    setup_code = (
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])\n"
        "os.kill(os.getpid(), signal.SIGHUP)"
    )
    server = serve(command=build_command(setup_code))
    wait_until(lambda: "Reloaded" in server.log)


@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGXCPU])
def test_stop_signal_ends_commands_and_exits_zero(serve, model, number):
    server = serve(config=NO_GRACE)
    pid = start_long_command(server, model)
    assert server.stop(number) == 0
    assert not is_running(pid)


@pytest.mark.parametrize("is_nohup", [False, True])
def test_closed_terminal_stops_server_unless_nohup(tmp_path, model, is_nohup):
    master, slave = os.openpty()
    setup_code = (
        f"os.setsid(); os.dup2(os.open({os.ttyname(slave)!r}, os.O_RDWR), 2)\n"
        f"signal.signal(signal.SIGHUP, signal.{'SIG_IGN' if is_nohup else 'SIG_DFL'})"
    )
    with Server(tmp_path, model, config=NO_GRACE, command=build_command(setup_code)) as server:
        pid = start_long_command(server, model)
        os.close(slave)
        os.close(master)
        if is_nohup:
            assert server.send_and_wait(server.create_strand(), "hi")[
                "reply"
            ] == "ok" and is_running(pid)
        else:
            assert server.process.wait(30) == 0 and not is_running(pid)


def test_commands_inherit_no_ignored_or_blocked_signal(serve, model):
    setup_code = (
        "for name in 'HUP INT QUIT USR1 TSTP TTOU'.split():\n"
        "    signal.signal(signal.Signals['SIG' + name], signal.SIG_IGN)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])"
    )
    server = serve(command=build_command(setup_code))
    model.queue_replies(build_shell_reply("grep -E '^Sig(Ign|Blk)' /proc/self/status"))
    server.send_and_wait(server.create_strand(), "go")
    masks = re.findall(r"[0-9a-f]{16}", model.requests[-1].messages[-1].text)
    standard_signals = 2**31 - 1  # The C library reserves some of the higher numbers.
    assert [int(mask, 16) & standard_signals for mask in masks] == [0, 0]
