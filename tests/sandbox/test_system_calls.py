import os
import socket
import subprocess
from types import SimpleNamespace

import pytest

from santi.sandbox.support import SandboxUnavailableError, detect_support
from tests.sandbox.harness import PYTHON, build_policy


@pytest.fixture
def other_pid():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


@pytest.fixture
def service_socket(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        directory_fd = os.open(tmp_path, os.O_PATH)  # A socket address has at most 107 bytes.
        listener.bind(f"/proc/self/fd/{directory_fd}/service")
        os.close(directory_fd)
        listener.listen()
        yield tmp_path / "service"


async def test_filter_and_process_isolation(abi_runner, other_pid):
    has_scopes = abi_runner.sandbox.support.abi >= 6
    expected = {
        "syscall(160, 10, bytes(16))": "EPERM",
        "resource.prlimit(0, 10, (1, 1))": "EPERM",
        f"resource.prlimit({other_pid}, resource.RLIMIT_CORE, (0, 0))": "EPERM",
        "resource.prlimit(os.getpid(), 10); resource.setrlimit(resource.RLIMIT_CORE, (0, 0))": "ok",
        "fcntl.ioctl(os.openpty()[1], termios.TIOCSTI, b'x')": "EPERM",
        "syscall(425, 1, None)": "ENOSYS",
        "syscall(248, None, None, None, 0, -4)": "ENOSYS",  # add_key could replace the witness.
        "syscall(250, 9999)": "ENOSYS",
        f"open('/proc/{other_pid}/mem', 'rb')": "EACCES",
        f"open('/proc/{other_pid}/environ', 'rb')": "EACCES",
        f"open('/proc/{os.getpid()}/mem', 'rb')": "EACCES",
        f"os.kill({other_pid}, 0)": "EPERM" if has_scopes else "ok",
    }
    errors = await abi_runner.list_errors(build_policy(), *expected)
    assert dict(zip(expected, errors, strict=True)) == expected


async def test_capabilities_are_dropped_only_in_the_child(runner):
    command = ["grep", "-E", "^(Cap(Prm|Amb)|NoNewPrivs|Seccomp):", "/proc/self/status"]
    before = await runner.get_output(None, command)
    confined = (await runner.get_output(build_policy(), command)).split()[1::2]
    assert int(confined[0], 16) == int(before.split()[1], 16) & 0b1011
    assert [int(text) for text in confined[1:]] == [0, 1, 2]
    assert await runner.get_output(None, command) == before


@pytest.mark.parametrize("has_network", [True, False])
async def test_network_setting(abi_runner, has_network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        errors = await abi_runner.list_errors(
            build_policy(has_network=has_network),
            f"socket.socket().connect({listener.getsockname()})",
            "socket.socket(type=socket.SOCK_DGRAM)",
            "socket.socketpair()",
            "socket.socket(socket.AF_UNIX)",
        )
    allows_unix = has_network or abi_runner.sandbox.support.abi >= 9
    ip_error = "ok" if has_network else "EPERM"
    assert errors == [ip_error, ip_error, "ok", "ok" if allows_unix else "EPERM"]


@pytest.mark.parametrize("abi", [2, 6, 8])
async def test_service_socket_disables_unix_sockets_below_abi_9(create_runner, service_socket, abi):
    runner = create_runner(abi, [str(service_socket)])
    statements = ["socket.socket(socket.AF_UNIX)", "socket.socketpair(type=socket.SOCK_DGRAM)"]
    assert await runner.list_errors(build_policy(), *statements) == ["EPERM", "EPERM"]
    assert str(service_socket) in runner.sandbox.support.gaps[0]
    service_socket.unlink()
    assert await runner.list_errors(build_policy(), *statements) == ["ok", "ok"]


async def test_abi_9_allows_only_own_and_listed_sockets(create_runner, service_socket, tmp_path):
    runner = create_runner(9, [str(service_socket)])
    connect = "socket.socket(socket.AF_UNIX).connect({!r})".format
    bind = "listener = socket.socket(socket.AF_UNIX); listener.bind('own'); listener.listen()"
    policy = build_policy(writable=[tmp_path])
    errors = await runner.list_errors(policy, connect("service"), bind, connect("own"))
    assert errors == ["EACCES", "ok", "ok"]
    policy = build_policy(sockets=[service_socket])
    assert await runner.list_errors(policy, connect("service")) == ["ok"]


@pytest.mark.parametrize(("abi", "gap_count"), [(2, 3), (3, 2), (5, 2), (6, 1), (8, 1), (9, 0)])
def test_support_reports_gaps(create_runner, abi, gap_count):
    support = create_runner(abi).sandbox.support
    assert (support.abi, support.is_available, len(support.gaps)) == (abi, True, gap_count)


def test_sandbox_is_unavailable_on_abi_1_and_other_architectures(monkeypatch):
    assert not detect_support(1).is_available
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="aarch64"))
    assert "aarch64" in detect_support().unavailable_reason


async def test_unavailable_sandbox_starts_only_unconfined_processes(create_runner):
    runner = create_runner(0)
    with pytest.raises(SandboxUnavailableError):
        await runner.run(build_policy(), "true")
    assert await runner.get_output(None, [PYTHON, "-S", "-c", "print(1)"]) == "1\n"
