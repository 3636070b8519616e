"""Irreversibly restricting the calling thread. The system call numbers are those of x86-64.

A job's sidecar imports this file as a top-level module, so it imports only what the sidecar does.
"""

import ctypes
import os

_SYS_CAPGET, _SYS_CAPSET, _SYS_PRCTL, _SYS_LANDLOCK_RESTRICT_SELF = 125, 126, 157, 446
SYS_SECCOMP = 317
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CAPABILITY_VERSION_3 = 0x20080522
# CAP_CHOWN, CAP_DAC_OVERRIDE and CAP_FOWNER: root keeps its file access, within Landlock's rules.
_RETAINED_CAPABILITIES = 1 << 0 | 1 << 1 | 1 << 3
_SECCOMP_SET_MODE_FILTER = 1
# Without this flag, kernels before 5.16 enable slow speculation mitigations for the process.
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4
_BPF_INSTRUCTION_BYTES = 8
_LIBC = ctypes.CDLL(None, use_errno=True)
_CapabilityHeader, _CapabilitySets = ctypes.c_uint32 * 2, ctypes.c_uint32 * 6


class _FilterProgram(ctypes.Structure):
    _fields_ = (("instruction_count", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def restrict_payload(
    tag: tuple[int, int], seccomp_filter: bytes | None, ruleset_fd: int = 3
) -> None:
    """Tag a forked child, and confine it unless `seccomp_filter` is None. Call just before exec.

    `tag` is a resource limit and its value. If this raises OSError, the child must not exec.
    """
    limits = (ctypes.c_uint64 * 2)(tag[1], tag[1])
    _check_result(_LIBC.setrlimit64(tag[0], limits))
    if seccomp_filter is not None:
        restrict_file_access(ruleset_fd)
        install_filter(seccomp_filter)
        # With this descriptor, the payload could add rules to the server's cached ruleset.
        os.close(ruleset_fd)


def install_filter(seccomp_filter: bytes, flags: int = 0) -> int:
    """Filter the calling thread and its future children. Call `restrict_file_access` first."""
    program = _FilterProgram(len(seccomp_filter) // _BPF_INSTRUCTION_BYTES, seccomp_filter)
    flags |= _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    return call_kernel(SYS_SECCOMP, _SECCOMP_SET_MODE_FILTER, flags, ctypes.byref(program))


def restrict_file_access(ruleset_fd: int) -> None:
    """Without a seccomp filter, this suffices only for a thread that runs santi's own code."""
    call_kernel(_SYS_PRCTL, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _drop_capabilities()
    call_kernel(_SYS_LANDLOCK_RESTRICT_SELF, ruleset_fd, 0)


def protect_process_memory() -> None:
    """Make this process non-dumpable: its memory and descriptors then require CAP_SYS_PTRACE."""
    call_kernel(_SYS_PRCTL, _PR_SET_DUMPABLE, 0, 0, 0, 0)


def call_kernel(syscall_number: int, *arguments: object) -> int:
    """Make a system call, or raise OSError. Arguments other than integers are pointers."""
    converted = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return _check_result(_LIBC.syscall(ctypes.c_long(syscall_number), *converted))


def _drop_capabilities() -> None:
    # Because of no_new_privs, exec does not restore them, even for uid 0.
    header, current = _CapabilityHeader(_CAPABILITY_VERSION_3, 0), _CapabilitySets()
    call_kernel(_SYS_CAPGET, header, current)
    effective, permitted = (mask & _RETAINED_CAPABILITIES for mask in current[:2])
    call_kernel(_SYS_CAPSET, header, _CapabilitySets(effective, permitted))


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
