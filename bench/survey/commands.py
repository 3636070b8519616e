"""The `santi` commands, each as a whole process.

Long-running commands are in `programs` and `bridges`. Mail verbs share one client, so only a few
are here, and all are timed as routes.
"""

import asyncio
import json
from subprocess import DEVNULL, PIPE
from typing import Any
from uuid import uuid4

from bench import SANTI_BIN
from bench.checks import check
from bench.model_script import Mode, build_message
from bench.survey.routes import WAIT_FOR_RECEIPT, create_effect_in_state, obtain_job_capability
from bench.survey.timing_client import TimingClient

# Run in order. `-> NAME FIELD` stores a field of the output as `{NAME}` for later lines.
_COMMAND_LINES = """
health
errors
usage
completion bash
soul create -> soul_id id
soul list
soul get {soul_id}
soul set {soul_id} --daily-tokens 1000
soul delete {soul_id} --yes
ask work
strand create
strand list
strand set {strand_id} --approvals off
strand send {strand_id} work --watch
strand set {strand_id} --name {zone_id}
strand get {zone_id}
strand pause {strand_id}
strand resume {strand_id}
strand messages {strand_id}
strand timeline {strand_id}
strand runtime {strand_id}
strand budget {strand_id}
strand materials {strand_id}
strand errors {strand_id}
strand inbox {strand_id}
strand export {strand_id}
strand drive {strand_id}
strand stop {strand_id}
strand fork {strand_id} -> fork strand.id
strand end {fork}
turn list
turn get {turn_id}
turn stop {turn_id}
receipt {inbox_id}
search --strand {strand_id} work
effect list
effect query {effect_id}
effect resolve {effect_id} --outcome applied --evidence seen
compact exec {strand_id} --from 1 --to 1 --summary work -> compact_id compact
compact capsule {strand_id} --from 1 --to 3 --summary work --source me --reason size --risk none
compact query --compact {compact_id}
env set strand {strand_id} COLOUR green
env list strand {strand_id}
env end strand {strand_id} COLOUR
object put santi://soul_default/{strand_id}/note santi.toml
object get santi://soul_default/{strand_id}/note
object list santi://soul_default/{strand_id}/
object delete santi://soul_default/{strand_id}/note
downstream add {zone_id}
downstream rotate {zone_id}
downstream list
downstream remove {zone_id}
webhook ensure survey --credential HOOK_SECRET --soul soul_default
webhook list
schedule add {strand_id} wake --every 1h -> schedule_id id
schedule get {schedule_id}
schedule list
schedule remove {schedule_id}
job create survey true -> job_id job.id
job wait {job_id}
job get {job_id}
job list
job logs {job_id}
job cancel {job_id}
job ack {job_id}
mail setup --project Survey
mail projects
"""


async def time_all(timer: TimingClient) -> None:
    job_capability = await obtain_job_capability(timer)
    await time_approval_commands(timer)
    await timer.create_strand()
    await create_effect_in_state(timer, "dispatching", "sleep 60")
    stopped = await timer.send_request("POST /strands/{strand_id}/stop")
    await timer.run_turn(build_message(Mode.INSTANT))
    timer.ids |= {"turn_id": stopped["turn"], "zone_id": f"z{uuid4().hex}"}
    for line in _COMMAND_LINES.strip().splitlines():
        await time_command(timer, line, "", SANTI_JOB_CREATE_CAPABILITY=job_capability)


async def time_approval_commands(timer: TimingClient) -> None:
    """Time the commands that need a turn which is waiting for approval."""
    await timer.create_strand()
    await timer.send_request("PATCH /strands/{strand_id}", {"approvals": True})
    await create_effect_in_state(timer, "prepared", "true")
    timer.ids["later"] = (await timer.send("Later."))["receipt"]["inbox_id"]
    await time_command(timer, "strand withdraw {later}")
    await time_command(timer, "effect deny {effect_id}")
    await timer.send_request(WAIT_FOR_RECEIPT)
    await create_effect_in_state(timer, "prepared", "true")
    await time_command(timer, "effect approve {effect_id}")
    await timer.send_request(WAIT_FOR_RECEIPT)


async def time_command(timer: TimingClient, line: str, note: str = "", **variables: str) -> None:
    command, _, capture = line.partition(" -> ")
    name = " ".join(word for word in command.split()[:2] if word.isalpha())
    with timer.measure_duration(f"`santi {name}` {note}".strip()):
        output = await run_program(
            timer, "santi", *command.format_map(timer.ids).split(), **variables
        )
    if capture:
        label, path = capture.split()
        value: Any = json.loads(output)
        for step in path.split("."):
            value = value[step]
        timer.ids[label] = value


async def run_program(
    timer: TimingClient, program: str, *arguments: str, **variables: str
) -> bytes:
    process = await asyncio.create_subprocess_exec(
        SANTI_BIN / program,
        *arguments,
        cwd=timer.server.directory,
        env=build_environment(timer) | variables,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
    )
    output, stderr = await process.communicate()
    check(process.returncode == 0, f"{program} {arguments} failed: {(stderr or output).decode()}")
    return output


def build_environment(timer: TimingClient) -> dict[str, str]:
    url = f"http://127.0.0.1:{timer.server.port}"
    return timer.server.build_environment() | {"SANTI_API_URL": url, "TERM": "xterm-256color"}
