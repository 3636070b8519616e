"""Small values in the user's kernel keyring, which lasts until a reboot.

The sandbox denies these system calls, so no agent can change a value. Where they are unavailable,
as under Docker's default seccomp profile, a write returns False and a read returns nothing.
"""

import ctypes
import os

# The system call numbers are those of x86-64, the only architecture that has the sandbox.
_IS_SUPPORTED = os.uname().machine == "x86_64"
_ADD_KEY, _KEYCTL = 248, 250
_KEYCTL_SEARCH, _KEYCTL_READ = 10, 11
_THREAD_KEYRING, _USER_KEYRING = -1, -4
_syscall = ctypes.PyDLL(None).syscall  # PyDLL keeps the GIL: these calls do no I/O.


def write_value(name: str, value: bytes) -> bool:
    """Create or replace the key `name`, and return whether that succeeded."""
    return _call_kernel(_ADD_KEY, b"user", name.encode(), value, len(value), _USER_KEYRING) > 0


def read_value(name: str, size: int) -> bytes:
    """Return the value of the key `name`, or b"" unless it exists and has `size` bytes."""
    # Only a possessor may read a key, so the search links it into this thread's keyring.
    serial = _call_kernel(
        _KEYCTL, _KEYCTL_SEARCH, _USER_KEYRING, b"user", name.encode(), _THREAD_KEYRING
    )
    buffer = ctypes.create_string_buffer(size)
    is_read = serial > 0 and _call_kernel(_KEYCTL, _KEYCTL_READ, serial, buffer, size) == size
    return buffer.raw if is_read else b""


def _call_kernel(*arguments: object) -> int:
    if not _IS_SUPPORTED:
        return -1
    return int(_syscall(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)))
