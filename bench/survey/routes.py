"""Time every HTTP route once. Each call creates its own resources, so it can be repeated."""

import hashlib
import hmac
from typing import Any
from uuid import uuid4

import msgspec

from bench.checks import check, wait_until
from bench.contenders.santi import API, WAIT_SECONDS
from bench.model_script import Mode, build_message, build_tool_call_message
from bench.scenarios.jobs import SOUL_HEADER
from bench.survey.timing_client import HOOK_SECRET, TimingClient

WAIT_FOR_RECEIPT = f"GET /receipts/{{inbox_id}}?wait_seconds={WAIT_SECONDS}"
_STRAND_PAGES = ("", "/messages", "/timeline", "/runtime", "/budget", "/inbox", "/errors")
_LISTS = (
    "souls strands usage downstreams webhooks effects errors receipts receipts/failed schedules"
    " turns"
)


async def time_all(timer: TimingClient) -> None:
    for time_routes in (
        time_strand_routes,
        time_setting_routes,
        time_effect_routes,
        time_job_routes,
        time_downstream_routes,
        time_webhook_routes,
    ):
        await time_routes(timer)
    for name in ("health", "status", "openapi.json", *_LISTS.split()):
        await timer.time_request(f"GET /{name}")
    await timer.time_request("GET /errors/{kind}/{scope_id}")
    await timer.time_request("POST /reload")
    await timer.time_request("POST /operator-key/rotate")
    await timer.time_request("GET /search?query=work&strand={strand_id}")
    with timer.measure_duration(
        "A search of every transcript", first_label="which updates the index"
    ):
        await timer.send_request("GET /search?query=work")
    for path in ("/events", "/errors/events", "/strands/{strand_id}/events", "/turn-events/stream"):
        bearer = timer.server.zone.bearer if path.startswith("/turn") else ""
        with timer.measure_duration(f"GET {path}"):
            stream = await timer.server.subscribe(API + path.format_map(timer.ids), b"id:", bearer)
        stream.close()
    for path in ("/", "/console/index.html", "/metrics"):  # Not JSON, and not under the API.
        with timer.measure_duration(f"GET {path}"):
            page = await timer.server.subscribe(path, b"\r\n\r\n")
        page.close()
    chat = {
        "model": "soul_default",
        "messages": [{"role": "user", "content": build_message(Mode.INSTANT)}],
    }
    for line in ("GET /v1/models", "GET /v1/models/{model}", "POST /v1/chat/completions"):
        method, path = line.format(model="soul_default").split()
        with timer.measure_duration(line):
            await timer.connection.request(method, path, chat if method == "POST" else None, "")
    await timer.time_request("POST /strands/drive")
    await timer.time_request("POST /errors/acknowledge")
    timer.ids["strand_id"] = (await timer.time_request("POST /strands/{strand_id}/fork"))["strand"][
        "id"
    ]
    await timer.time_request("DELETE /strands/{strand_id}")


async def time_strand_routes(timer: TimingClient) -> None:
    time_request, ids = timer.time_request, timer.ids
    ids["strand_id"] = (await time_request("POST /strands"))["strand"]["id"]
    body = {"content": [{"type": "text", "text": build_message(Mode.INSTANT)}]}
    sent = await time_request(
        "POST /strands/{strand_id}/send", body | {"wait_seconds": WAIT_SECONDS}
    )
    ids |= {"turn_id": sent["turn"]["id"], "kind": "strand", "scope_id": ids["strand_id"]}
    await time_request("GET /turns/{turn_id}")
    for page in _STRAND_PAGES:
        await time_request("GET /strands/{strand_id}" + page)
    await time_request("POST /strands/{strand_id}/materials", {"kind": "system_prompt"})
    summary = {"summary": "Work.", "from": 1, "to": 2}
    ids["compact_id"] = (await time_request("POST /strands/{strand_id}/compact", summary))[
        "compact"
    ]
    await time_request("GET /compacts/{compact_id}")
    await time_request("POST /strands/{strand_id}/pause")
    await time_request("POST /strands/{strand_id}/resume")
    await time_request("POST /strands/{strand_id}/drive")
    ids["turn_id"] = (await timer.send(build_message(Mode.HANG)))["turn"]["id"]
    ids["inbox_id"] = (await timer.send("Later."))["receipt"]["inbox_id"]
    await time_request("GET /receipts/{inbox_id}")
    await time_request("POST /receipts/{inbox_id}/withdraw")
    await time_request("POST /turns/{turn_id}/stop")
    await timer.send(build_message(Mode.HANG))
    await time_request("POST /strands/{strand_id}/stop")


async def time_setting_routes(timer: TimingClient) -> None:
    time_request, ids = timer.time_request, timer.ids
    ids |= {"soul_id": (await time_request("POST /souls"))["id"], "name": "COLOUR"}
    await time_request("GET /souls/{soul_id}")
    await time_request("PATCH /souls/{soul_id}", {"daily_tokens": 1000})
    version = (await time_request("GET /souls/{soul_id}/memory"))["version"]
    await time_request(
        "PUT /souls/{soul_id}/memory", {"text": "Note.", "expected_version": version}
    )
    for scope, owner in (("souls", ids["soul_id"]), ("strands", ids["strand_id"])):
        ids["owner"], path = owner, f"/{scope}/{{owner}}/environment"
        await time_request(f"POST {path}", {"name": "COLOUR", "value": "green"})
        await time_request(f"GET {path}")
        await time_request(f"DELETE {path}/{{name}}")
    await time_request("GET /souls/{soul_id}/inventory")
    await time_request("DELETE /souls/{soul_id}")
    ids |= {"soul": "soul_default", "strand": ids["strand_id"], "key": "note.json"}
    await time_request("PUT /bucket/{soul}/{strand}/{key}", {"note": "text"})
    await time_request("GET /bucket/{soul}/{strand}")
    for method in ("GET", "DELETE"):
        await time_request(method + " /bucket/{soul}/{strand}/{key}")
    schedule = {"strand": ids["strand_id"], "text": "Plan the year.", "cron": "0 9 1 1 *"}
    ids["schedule_id"] = (await time_request("POST /schedules", schedule))["id"]
    for method in ("GET", "DELETE"):
        await time_request(method + " /schedules/{schedule_id}")


async def time_effect_routes(timer: TimingClient) -> None:
    time_request = timer.time_request
    await timer.create_strand()
    await time_request("PATCH /strands/{strand_id}", {"approvals": True})
    for verdict in ("deny", "approve"):
        await create_effect_in_state(timer, "prepared", "true")
        await time_request("GET /effects/{effect_id}")
        await time_request("POST /effects/{effect_id}/" + verdict)
        await timer.send_request(WAIT_FOR_RECEIPT)
    results = (await timer.send_request("GET /strands/{strand_id}/runtime"))["results"]
    timer.ids["result_id"] = results[0]["id"]
    await time_request("GET /results/{result_id}/images")
    await timer.create_strand()
    await create_effect_in_state(timer, "dispatching", "sleep 60")
    await timer.send_request("POST /strands/{strand_id}/stop")
    await time_request(
        "POST /effects/{effect_id}/resolve", {"outcome": "applied", "evidence": "Seen."}
    )


async def create_effect_in_state(timer: TimingClient, state: str, command: str) -> None:
    sent = await timer.send(build_tool_call_message(("shell", {"command": command})))
    timer.ids["inbox_id"] = sent["receipt"]["inbox_id"]

    async def list_effects() -> Any:
        return await timer.send_request(f"GET /effects?state={state}")

    timer.ids["effect_id"] = (await wait_until(list_effects, f"an effect to be {state}"))[0][
        "effect"
    ]["id"]


async def time_job_routes(timer: TimingClient) -> None:
    header = f"x-santi-job-capability: {await obtain_job_capability(timer)}\r\n"
    body = {"description": "survey", "command": "echo begun; exec sleep 60"}
    timer.ids["job_id"] = (await timer.time_request("POST /jobs", body, header))["job"]["id"]
    for line in ("GET /jobs", "GET /jobs/{job_id}", "GET /jobs/{job_id}/logs"):
        await timer.time_request(line, None, SOUL_HEADER)
    await timer.time_request("POST /jobs/{job_id}/cancel", None, SOUL_HEADER)
    await timer.send_request(f"GET /jobs/{{job_id}}?wait_seconds={WAIT_SECONDS}", None, SOUL_HEADER)
    await timer.time_request("POST /jobs/{job_id}/ack", None, SOUL_HEADER)


async def obtain_job_capability(timer: TimingClient) -> str:
    await timer.create_strand()
    await timer.run_turn(build_message(Mode.CAPABILITY))
    return (timer.server.directory / "execution/capability").read_text().strip()


async def time_downstream_routes(timer: TimingClient) -> None:
    time_request, bearer = timer.time_request, timer.server.zone.bearer
    name = timer.ids["zone_id"] = f"z{uuid4().hex}"
    await time_request(
        "POST /downstreams", {"id": name, "prefix": f"{name}:", "digest": uuid4().hex * 2}
    )
    await time_request("POST /downstreams/{zone_id}/rotate", {"digest": uuid4().hex * 2})
    await time_request("DELETE /downstreams/{zone_id}")
    await time_request(
        "POST /ingest/batch", {"items": [build_ingest_item(name) for _ in range(10)]}, bearer
    )
    await time_request(f"POST /ingest?wait_seconds={WAIT_SECONDS}", build_ingest_item(name), bearer)
    await time_request("GET /turn-events", None, bearer)


def build_ingest_item(label: str, text: str = build_message(Mode.INSTANT)) -> dict[str, str]:
    return {"soul": "soul_default", "label": f"bench:{label}", "text": text, "request": uuid4().hex}


async def time_webhook_routes(timer: TimingClient) -> None:
    timer.ids["name"] = "survey"
    hook = {"adaptor": "github", "soul": "soul_default", "credential": "HOOK_SECRET"}
    await timer.time_request("POST /webhooks", hook | {"name": "survey"})
    issue = {"number": 1, "user": {"login": "author"}, "body": "It broke."}
    body = {"action": "opened", "issue": issue, "repository": {"full_name": "team/work"}}
    signature = hmac.new(HOOK_SECRET.encode(), msgspec.json.encode(body), hashlib.sha256)
    headers = (
        f"X-Hub-Signature-256: sha256={signature.hexdigest()}\r\n"
        f"X-GitHub-Event: issues\r\nX-GitHub-Delivery: {uuid4()}\r\n"
    )
    check(
        "inbox" in await timer.time_request("POST /webhooks/{name}", body, headers),
        "webhook ignored",
    )


async def check_coverage(timer: TimingClient) -> None:
    paths = (await timer.send_request("GET /openapi.json"))["paths"]
    lines = {f"{verb.upper()} {path.removeprefix(API)}" for path in paths for verb in paths[path]}
    timed = {title.partition(" (")[0] for title in timer.figures}
    untimed_routes = sorted(lines - timed)
    check(not untimed_routes, f"time these in bench/survey/routes.py: {untimed_routes}")
