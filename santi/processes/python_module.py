"""Runs one of santi's own modules in a short-lived interpreter."""

import os
import sys

import trio

from santi_estate.integrity.witness import ROOT_VARIABLE

_INHERITED_VARIABLES = (
    *("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "HOME"),
    ROOT_VARIABLE,
)


def build_module_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def build_module_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}


async def run_python_module(module: str, stdin: bytes) -> bytes:
    """Return the stdout of `module`. Raise `OSError` if it fails. Cancellation terminates it."""
    process = await trio.run_process(
        build_module_command(module),
        stdin=stdin,
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env=build_module_environment(),
    )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"{module} exited with status {process.returncode}: {last_line}")
    return process.stdout
