"""Request texts and mock model replies, which are identical for every contender."""

import json
import re
from enum import StrEnum

from bench.checks import check

MODE_MARKER = "mode="
WORD = "token "
REPLY_DELTAS = 20
REPLY = WORD * REPLY_DELTAS
BURST_DELTAS = 500
SLOW_SECONDS = 2
# In a paced delta, this marker precedes the monotonic time at which the model sent it.
TIME_MARKER = "sent@"
DELTA_MARKER = b'"beat":"delta"'
SHELL_COMMAND = "echo done >>calls; echo done"
_SENT_AT = re.compile(TIME_MARKER.encode() + rb"([\d.]+) ")


class Mode(StrEnum):
    """The mock model's behaviour. The last mode named in a request applies."""

    INSTANT = "instant"
    SLOW = "slow"
    PACED = "paced"  # With the count and rate that `build_paced_message` encodes after the mode.
    BURST = "burst"
    HANG = "hang"
    REJECT = "reject"
    SHELL = "shell"
    CAPABILITY = "capability"  # One shell call, which writes execution/capability.
    CALLS = "calls"  # The tool calls that `build_tool_call_message` encodes after the mode.


def build_message(mode: Mode) -> str:
    return f"Please tell me how the work is going today. {MODE_MARKER}{mode};"


def build_paced_message(delta_count: int, deltas_per_second: int) -> str:
    return f"{build_message(Mode.PACED)}{delta_count},{deltas_per_second};"


def compute_delays_ms(reads: list[tuple[float, bytes]], expected_count: int) -> dict[float, float]:
    """Return the delay until one subscriber's read, by the time of each paced delta's write."""
    first_reads: dict[float, float] = {}  # The finished message repeats every delta's text.
    tail = b""  # A delta may be split between two reads.
    for read_at, data in reads:
        for sent_at in _SENT_AT.findall(tail + data):
            first_reads.setdefault(float(sent_at), read_at)
        tail = (tail + data)[-32:]
    check(len(first_reads) == expected_count, "a subscriber missed a delta")
    return {sent_at: (read_at - sent_at) * 1000 for sent_at, read_at in first_reads.items()}


def build_shell_message() -> str:
    """Return a message that makes the model run `SHELL_COMMAND` once, and then reply."""
    return build_tool_call_message(("shell", {"command": SHELL_COMMAND}))


def build_delegation_message(argument_name: str, child_count: int) -> str:
    """Return a message that makes the model call `spawn_agent` `child_count` times in one reply."""
    call = ("spawn_agent", {argument_name: build_message(Mode.INSTANT)})
    return build_tool_call_message(*[call] * child_count)


def build_tool_call_message(*calls: tuple[str, object]) -> str:
    """Return a message that makes the model issue `calls` once. Each is (tool name, arguments)."""
    return f"{build_message(Mode.CALLS)}{json.dumps(calls).encode().hex()};"
