"""The soak's trees of sub-agents, and the check that each child's ending is delivered once."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from bench.checks import check
from bench.contenders.santi import WAIT_SECONDS
from bench.load import run_concurrently
from bench.model_script import REPLY, build_tool_call_message

_CHILD_COUNT = 3
_CACHED_RULESET_COUNT = 256  # The server's limit. Each strand's ruleset holds a descriptor.
_CONCURRENT_TREE_COUNT = 16
# A stop comes before the spawns, while the children start, or during their commands.
_STOP_DELAYS_SECONDS = (0, 0.05, 0.5)


@dataclass
class TreeWorkload:
    send_request: Callable[..., Awaitable[Any]]
    expected_states: dict[str, str]
    confirmed_markers: set[str] = field(default_factory=set)  # Set by `check_trees`.
    _completed_root_ids: list[str] = field(default_factory=list)
    _stopped_root_ids: list[str] = field(default_factory=list)

    async def delegate_tasks(self) -> None:
        root_id = await self._start_tree("sleep 0.2", WAIT_SECONDS)
        self._completed_root_ids.append(root_id)

    async def fill_sandbox_cache(self) -> None:
        """Run commands in more strands than the cache holds, so that any later growth is a leak."""
        for _ in range(_CACHED_RULESET_COUNT // (_CHILD_COUNT * _CONCURRENT_TREE_COUNT) + 1):
            await run_concurrently(self.delegate_tasks() for _ in range(_CONCURRENT_TREE_COUNT))

    async def stop_tree(self) -> None:
        root_id = await self._start_tree("sleep 600", 0)
        index = len(self._stopped_root_ids) % len(_STOP_DELAYS_SECONDS)
        await asyncio.sleep(_STOP_DELAYS_SECONDS[index])
        await self.send_request("POST", f"/strands/{root_id}/stop")
        self._stopped_root_ids.append(root_id)

    async def check_trees(self) -> dict[str, int]:
        """Check every tree of an idle server, and return the counts of their children."""
        counts = {}
        for name, root_ids in (
            ("Children that ended", self._completed_root_ids),
            ("Children that were stopped", self._stopped_root_ids),
        ):
            is_stopped = root_ids is self._stopped_root_ids
            counts[name] = sum([await self._check_tree(each, is_stopped) for each in root_ids])
        check(counts["Children that ended"], "no child was spawned")
        return counts

    async def _start_tree(self, command: str, wait_seconds: float) -> str:
        """Each child appends a marker and runs `command`. The first runs in the background."""
        calls = []
        for index in range(_CHILD_COUNT):
            shell_call = ("shell", {"command": f"echo {uuid4().hex} >> child-commands; {command}"})
            arguments = {"task": build_tool_call_message(shell_call), "background": index == 0}
            calls.append(("spawn_agent", arguments))
        root_id: str = (await self.send_request("POST", "/strands"))["strand"]["id"]
        content = [{"type": "text", "text": build_tool_call_message(*calls)}]
        body = {"content": content, "request": uuid4().hex, "wait_seconds": wait_seconds}
        response = await self.send_request("POST", f"/strands/{root_id}/send", body)
        self.expected_states[response["receipt"]["inbox_id"]] = "kept"
        return root_id

    async def _check_tree(self, root_id: str, is_stopped: bool) -> int:
        root = await self.send_request("GET", f"/strands/{root_id}/runtime")
        children = await self.send_request("GET", f"/strands?owner={root_id}")
        check(len(children) <= _CHILD_COUNT, f"a spawn of {root_id} was repeated: {children}")
        check(
            Counter(result["call"] for result in root["results"])
            == Counter(call["id"] for call in root["calls"]),
            f"a call of {root_id} does not have exactly one result: {root}",
        )
        for child in children:
            check(not child["turn"] and not child["pending"], f"a child has work left: {child}")
            await self._record_confirmed_marker(child["id"])
        if not is_stopped:
            _check_endings(root, [child["id"] for child in children])
        return len(children)

    async def _record_confirmed_marker(self, child_id: str) -> None:
        child = await self.send_request("GET", f"/strands/{child_id}/runtime")
        if any(effect["state"] == "confirmed" for effect in child["effects"]):
            self.confirmed_markers.add(json.dumps(child["calls"]).partition("echo ")[2].split()[0])


def _check_endings(root: Any, child_ids: list[str]) -> None:
    """An ending is a message with the child's id, or the result of a foreground call."""
    messages = [json.dumps(message) for message in root["messages"]]
    message_counts = [sum(child_id in text for text in messages) for child_id in child_ids]
    outputs = [f"{result['output']} {result['error']}" for result in root["results"]]
    result_count = sum(
        REPLY.strip() in output
        or ("in the background" not in output and any(each in output for each in child_ids))
        for output in outputs
    )
    check(
        max(message_counts, default=0) <= 1
        and sum(message_counts) + result_count == len(child_ids),
        f"{len(child_ids)} children have {message_counts} messages and {result_count} results "
        f"as their endings: {root}",
    )
