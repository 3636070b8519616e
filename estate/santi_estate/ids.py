"""Ids and timestamps. Both sort in time order, which keeps inserts at the end of a B-tree."""

import functools
import random
import time

Timestamp = str  # UTC to the millisecond: 2026-07-02T06:49:52.123Z

_random = random.Random()
_last_micros = 0


def new_id(prefix: str) -> str:
    """Return a unique id that starts with `prefix`. It is predictable, so it is no secret."""
    global _last_micros
    _last_micros = max(time.time_ns() // 1000, _last_micros + 1)
    return f"{prefix}_{_last_micros << 72 | _random.getrandbits(72):032x}"


def build_id_bound(prefix: str, seconds: float) -> str:
    """Return a lower bound of the ids that `new_id` returns from the Unix time `seconds` on."""
    return f"{prefix}_{int(seconds * 1_000_000) << 72:032x}"


def format_timestamp(seconds: float | None = None) -> Timestamp:
    """Format the Unix time `seconds`, or the current time if it is None."""
    whole_seconds, millis = divmod(int((time.time() if seconds is None else seconds) * 1000), 1000)
    return f"{_format_whole_seconds(whole_seconds)}.{millis:03}Z"


@functools.lru_cache(maxsize=4)
def _format_whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
