"""The seccomp filter for x86-64: what Landlock does not restrict."""

import errno
import os
import resource
import socket
import struct
import termios
from functools import cache

from santi.sandbox.support import SECCOMP_RET_ERRNO
from santi.sandbox.tags import RLIMIT_LOCKS

_LOAD, _AND, _JUMP_EQUAL, _JUMP_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_AUDIT_ARCH_X86_64, _X32_SYSCALL_BIT = 0xC000003E, 0x40000000
_SYS_OPEN, _SYS_IOCTL, _SYS_SOCKET, _SYS_SOCKETPAIR, _SYS_TRUNCATE = 2, 16, 41, 53, 76
_SYS_SETRLIMIT, _SYS_OPENAT, _SYS_PRLIMIT, _SYS_OPENAT2 = 160, 257, 302, 437
_SYS_ADD_KEY, _SYS_REQUEST_KEY, _SYS_KEYCTL, _SYS_IO_URING_SETUP = 248, 249, 250, 425
_SOCKET_TYPE_MASK = 0xF


def _encode(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)


_ALLOW = _encode(_RETURN, 0x7FFF0000)
_DENY = _encode(_RETURN, SECCOMP_RET_ERRNO | errno.EPERM)
# Programs fall back to older system calls on ENOSYS.
_UNSUPPORTED = _encode(_RETURN, SECCOMP_RET_ERRNO | errno.ENOSYS)


@cache
def build_filter(
    *, has_network: bool, allows_unix_sockets: bool, allows_truncate: bool, tag_resource: int
) -> bytes:
    """Return a classic BPF program. `tag_resource` is the resource limit that holds the tag."""
    families = [socket.AF_NETLINK]
    families += [socket.AF_INET, socket.AF_INET6] if has_network else []
    families += [socket.AF_UNIX] if allows_unix_sockets else []
    handlers = {
        # io_uring operations bypass seccomp, and keyrings hold credentials and the witness.
        **dict.fromkeys(
            (_SYS_IO_URING_SETUP, _SYS_ADD_KEY, _SYS_REQUEST_KEY, _SYS_KEYCTL), _UNSUPPORTED
        ),
        _SYS_IOCTL: _match_argument(1, [termios.TIOCSTI, termios.TIOCLINUX], _DENY, _ALLOW),
        _SYS_SOCKET: _match_argument(0, families, _ALLOW, _DENY),
        **_build_limit_handlers(tag_resource),
    }
    if not allows_unix_sockets:
        # One socket of a datagram pair can still send to any address.
        types = [socket.SOCK_STREAM, socket.SOCK_SEQPACKET]
        handlers[_SYS_SOCKETPAIR] = _match_argument(1, types, _ALLOW, _DENY, _SOCKET_TYPE_MASK)
    if not allows_truncate:
        handlers |= _build_truncate_handlers()
    return b"".join(
        (
            _encode(_LOAD, _ARCHITECTURE_OFFSET),
            _encode(_JUMP_EQUAL, _AUDIT_ARCH_X86_64, skip_if_true=1) + _UNSUPPORTED,
            _encode(_LOAD, _NUMBER_OFFSET),
            _encode(_JUMP_AT_LEAST, _X32_SYSCALL_BIT, skip_if_false=1) + _UNSUPPORTED,
            *(_run_if_equal(number, handler) for number, handler in handlers.items()),
            _ALLOW,
        )
    )


def _build_limit_handlers(tag_resource: int) -> dict[int, bytes]:
    tag_resources = sorted({RLIMIT_LOCKS, tag_resource})
    # A nested server tags its children with RLIMIT_RSS, which Linux does not enforce either.
    write_other = _match_argument(1, [resource.RLIMIT_RSS], _ALLOW, _DENY)
    write = _match_argument(1, tag_resources, _DENY, _match_argument(0, [0], _ALLOW, write_other))
    # A call with a null `new_limit` only reads. BPF compares the pointer in two halves.
    allow_if_high_half_zero = _encode(_LOAD, _ARGUMENTS_OFFSET + 2 * 8 + 4)
    allow_if_high_half_zero += _run_if_equal(0, _ALLOW)
    return {
        _SYS_SETRLIMIT: _match_argument(0, tag_resources, _DENY, _ALLOW),
        _SYS_PRLIMIT: _match_argument(2, [0], allow_if_high_half_zero, write),
    }


def _build_truncate_handlers() -> dict[int, bytes]:
    # O_TRUNC also truncates in the two access modes for which Landlock requires no write access.
    flags, mask = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE], os.O_TRUNC | os.O_ACCMODE
    return {
        _SYS_TRUNCATE: _DENY,
        _SYS_OPEN: _match_argument(1, flags, _DENY, _ALLOW, mask),
        _SYS_OPENAT: _match_argument(2, flags, _DENY, _ALLOW, mask),
        _SYS_OPENAT2: _UNSUPPORTED,  # Its flags are in memory, which a filter cannot read.
    }


def _match_argument[T: int](
    index: int, values: list[T], on_match: bytes, otherwise: bytes, mask: int | None = None
) -> bytes:
    """Compare the low 32 bits of argument `index`; the kernel ignores the rest of an `int`."""
    program = _encode(_LOAD, _ARGUMENTS_OFFSET + 8 * index)
    if mask is not None:
        program += _encode(_AND, mask)
    return program + b"".join(_run_if_equal(value, on_match) for value in values) + otherwise


def _run_if_equal(value: int, block: bytes) -> bytes:
    return _encode(_JUMP_EQUAL, value, skip_if_false=len(block) // len(_ALLOW)) + block
