"""Detects when the server has spare CPU time for background work."""

import time

import trio

_MAX_CPU_FRACTION = 0.25
_SHORT_SAMPLE_SECONDS, _LONG_SAMPLE_SECONDS = 0.02, 0.5


async def wait_until_idle() -> None:
    """Return after half a second in which the process used little CPU."""
    while await _measure_cpu_fraction(_LONG_SAMPLE_SECONDS) > _MAX_CPU_FRACTION:
        pass


async def pause_while_busy() -> None:
    """Call between slices of work. It samples while the caller sleeps, to exclude its CPU use."""
    if await _measure_cpu_fraction(_SHORT_SAMPLE_SECONDS) > _MAX_CPU_FRACTION:
        await wait_until_idle()


async def _measure_cpu_fraction(seconds: float) -> float:
    start_time, start_cpu_seconds = time.monotonic(), time.process_time()
    await trio.sleep(seconds)
    return (time.process_time() - start_cpu_seconds) / (time.monotonic() - start_time)
