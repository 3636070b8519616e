"""Returns freed heap memory to the operating system."""

import ctypes

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def trim_heap() -> None:
    """malloc would otherwise retain the memory freed after a burst of work."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
