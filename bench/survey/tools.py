"""The file tools and the agent tools, each as a whole turn. Sizes grow with `timer.scale`."""

from typing import Any

from bench.checks import check
from bench.model_script import Mode, build_message, build_tool_call_message
from bench.survey.commands import time_command
from bench.survey.timing_client import TimingClient

_LINE_COUNT = 500
_CHILD_COUNT = 10


async def time_file_tools(timer: TimingClient) -> None:
    line_count = _LINE_COUNT * timer.scale
    content = "".join(f"value_{index} = compute({index}, options)\n" for index in range(line_count))
    last_line = content.splitlines()[-1]
    for name, tool, arguments in (
        ("`write_file`", "write_file", {"content": content}),
        ("`read_file`", "read_file", {}),
        ("`read_file` of the last line", "read_file", {"start_line": line_count}),
        ("`edit_file`", "edit_file", {"old_text": last_line, "new_text": "edited"}),
        (
            "`edit_file` of every line",
            "edit_file",
            {"old_text": "compute", "new_text": "derive", "replace_all": True},
        ),
    ):
        await timer.create_strand()
        (result,) = await _time_calls(timer, name, (tool, {"path": "source.py"} | arguments))
        check(result["error"] is None, f"{name} failed: {result}")
    arguments = {"path": "source.py", "old_text": content[-200:], "new_text": "edited"}
    (*_, result) = await _time_calls(timer, "`edit_file` without a match", ("edit_file", arguments))
    check(result["error"], f"`edit_file` accepted text that does not match: {result}")


async def time_agent_tools(timer: TimingClient) -> None:
    child_count = _CHILD_COUNT * timer.scale
    await timer.create_strand()
    spawn_call = ("spawn_agent", {"task": build_message(Mode.INSTANT)})
    await _time_successful_calls(timer, "`spawn_agent`, to the replies", [spawn_call] * child_count)
    await time_command(timer, "strand tree {strand_id}")
    with timer.measure_duration("Ending a strand with children"):
        await timer.send_request("DELETE /strands/{strand_id}")

    child_ids = await _spawn_streaming_children(timer, child_count)
    for tool, arguments in (("message_agent", {"text": "Continue."}), ("stop_agent", {})):
        calls = [(tool, {"strand": child_id} | arguments) for child_id in child_ids]
        await _time_successful_calls(timer, f"`{tool}` for each child", calls)
    await _spawn_streaming_children(timer, child_count)
    with timer.measure_duration("Stopping a strand with streaming children"):
        await timer.send_request("POST /strands/{strand_id}/stop")


async def _spawn_streaming_children(timer: TimingClient, child_count: int) -> list[str]:
    await timer.create_strand()
    # The mock obeys the last mode in a request, so `name` keeps the owner from hanging too.
    arguments = {
        "task": build_message(Mode.HANG),
        "name": build_message(Mode.INSTANT),
        "background": True,
    }
    calls = [("spawn_agent", arguments)] * child_count
    await _time_successful_calls(timer, "`spawn_agent` in the background", calls)
    with timer.measure_duration("Listing children"):
        children = await timer.send_request("GET /strands?owner={strand_id}&limit=1000")
    check(len(children) == child_count, f"{len(children)} of {child_count} children were listed")
    return [child["id"] for child in children]


async def _time_successful_calls(timer: TimingClient, name: str, calls: list[Any]) -> None:
    errors = [result for result in await _time_calls(timer, name, *calls) if result["error"]]
    check(not errors, f"{name} failed: {errors[:1]}")


async def _time_calls(timer: TimingClient, name: str, *calls: tuple[str, object]) -> Any:
    """Return the results of all the calls of the current strand."""
    text = build_tool_call_message(*calls)
    with timer.measure_duration(name):
        await timer.run_turn(text)
    return (await timer.send_request("GET /strands/{strand_id}/runtime?limit=1000"))["results"]


ALL = (time_file_tools, time_agent_tools)
