"""The workload that a frozen estate records. A new table needs a step here that fills it."""

import base64
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

from PIL import Image

from tests.support.images import encode_image
from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import wait_until

TOKEN = "frozen-zone-token"
TOMBSTONED_PROJECT = "Doomed"
SOUL = {"x-santi-soul-id": "soul_default"}


def build_server_options(alert_port):
    """`alert_port` must refuse connections, so that alerts stay queued."""
    mcp_server = Path(__file__).parents[1] / "tools/mcp/slow_server.py"
    config = f"""
        prices = {{ input = 2, output = 10 }}
        [alerts]
        url = "http://127.0.0.1:{alert_port}/"
        [mail]
        max_wakes = 1
        [mcp.slow]
        command = {json.dumps(sys.executable)}
        args = [{json.dumps(str(mcp_server))}]
        wait_seconds = 60
    """
    env = {"FROZEN_SECRET": "not-a-real-secret"}
    return {"config": config, "profile": {"kind": "openai_responses"}, "env": env}


def run_workload(server, model):
    """Return the responses that later versions must reproduce, and an idle strand to remove."""
    effect_path = create_unknown_effect(server, model)
    hold_a_strand(server, model)
    strand, paths = run_conversation(server, model)
    paths += [effect_path, *exchange_images(server, model), *run_subagents(server, model)]
    paths += [finish_jobs(server, model), *register_integrations(server), set_directories(server)]
    mail_requests = exchange_mail(server, model)
    start_unfinished_work(server, model)
    requests = [{"method": "GET", "url": path, "headers": SOUL} for path in paths]
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    requests += [{"method": "GET", "url": "/turn-events", "headers": bearer}, *mail_requests]
    requests.append(rotate_operator_key(server))
    complete_chat(server, requests[-1]["headers"])
    responses = [server.http.request(**each).raise_for_status().json() for each in requests]
    del responses[len(paths)]["cursor"]  # A copy's cursor jumps ahead.
    served = [{"request": r, "answer": a} for r, a in zip(requests, responses, strict=True)]
    return {"strand": strand, "served": served}, server.create_strand()


def create_unknown_effect(server, model):
    model.queue_replies(build_shell_reply("touch dispatched; sleep 60"))
    server.send(server.create_strand(), "Pay the invoice.")
    wait_until((server.home / "execution/dispatched").exists)
    server.restart()
    wait_until(lambda: not server.get("/status")["turns"], "the interrupted turn to end")
    return "/effects?state=unknown"


def hold_a_strand(server, model):
    start_hanging(server, model, server.create_strand())
    server.kill()
    runtime = server.home / "runtime"
    shutil.copytree(runtime.rename(server.home / "original"), runtime)
    server.start()


def run_conversation(server, model):
    soul = server.post("/souls", {"name": "clerk", "memory": "I keep the ledger."})["id"]
    strand = server.post("/strands", {"soul": soul, "name": "ledger"})["strand"]["id"]
    path = f"/strands/{strand}"
    server.post(f"{path}/environment", {"name": "TOKEN", "value": "env://FROZEN_SECRET"})
    model.queue_replies(
        build_text_reply("Grüße, 世界."),
        build_shell_reply("echo counted", thinking="Count first."),
        build_text_reply("Done."),
    )
    server.send_and_wait(strand, "Hello.", request="first")
    sent = server.send_and_wait(strand, "Count the ledger.")
    compact = server.post(f"{path}/compact", {"summary": "We met.", "from": 1, "to": 2})["compact"]
    fork = server.post(f"{path}/fork")["strand"]["id"]
    note = f"/bucket/{soul}/{strand}/note.json"
    server.call_api("PUT", note, {"note": "kept"})
    plan = {"strand": strand, "text": "Close the books.", "at": "2100-01-01T00:00:00Z"}
    schedule = server.post("/schedules", plan)["id"]
    return strand, [
        *(f"{path}/{page}" for page in ("timeline", "runtime", "environment")),
        f"/souls/{soul}",
        f"/strands/{fork}/messages",
        f"/compacts/{compact}",
        f"/receipts/{sent['receipt']['inbox_id']}",
        f"/schedules/{schedule}",
        note,
    ]


def set_directories(server):
    """One strand sets a project directory, and another inherits it from its soul."""
    soul = server.post("/souls", {})["id"]
    server.call_api("PATCH", f"/souls/{soul}", {"directory": "/usr/share"})
    server.post("/strands", {"soul": soul})
    server.post("/strands", {"directory": "/usr/share"})
    return "/strands?directory=/usr/share"


def exchange_images(server, model):
    """Store one image in a message and one in a tool result."""
    data = base64.b64encode(encode_image(Image.new("RGB", (2, 2)))).decode()
    image = {"type": "image", "mime_type": "image/png", "data_base64": data}
    path = f"/strands/{server.create_strand()}"
    model.queue_replies(build_tool_reply("slow__chart", {}))
    server.post(f"{path}/send", {"content": [image], "wait_seconds": 30})
    result_id = re.search(r'"(result_\w+)"', server.http.get(f"{path}/timeline").text)[1]
    return [f"{path}/timeline", f"/results/{result_id}/images"]


def run_subagents(server, model):
    """Finish one child, with structured output from it and from its owner. Stop another."""
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    task = {"task": "Count.", "name": "counter", "response_schema": schema}
    model.queue_replies(
        build_tool_reply("spawn_agent", task, usage=(1000, 10)),
        build_text_reply('{"count": 3}', usage=(500, 5)),
        build_text_reply('{"count": 4}'),
    )
    owner = server.create_strand()
    sent = server.send_and_wait(owner, "Delegate the count.", response_schema=schema)
    assert sent["output"] == {"count": 4}
    server.post(f"/strands/{start_stalled_tree(server, model, background=True)}/stop")
    wait_until(lambda: not server.get("/status")["turns"], "the stopped turns to end")
    return [
        f"/strands/{owner}/timeline",
        "/strands/counter/timeline",
        f"/receipts/{sent['receipt']['inbox_id']}",
        f"/turns/{sent['turn']['id']}",
    ]


def start_stalled_tree(server, model, *, background):
    """Return the owner of a child whose reply stalls. With `background`, its own stalls too."""
    replies = [build_tool_reply("spawn_agent", {"task": "Review.", "background": background})]
    replies += [build_stalled_reply()] * (2 if background else 1)
    owner, expected_count = server.create_strand(), len(model.requests) + len(replies)
    model.queue_replies(*replies)
    server.send(owner, "Delegate the review.")
    wait_until(lambda: len(model.requests) == expected_count, "the stalled model requests")
    return owner


def rotate_operator_key(server):
    """Return a request that only the new key authorizes."""
    result = server.run("santi-api", "key", "--rotate")
    assert result.returncode == 0, result.stderr
    headers = {"Authorization": f"Bearer {result.stdout.strip()}"}
    return {"method": "GET", "url": "/souls/clerk", "headers": headers}


def complete_chat(server, headers):
    body = {"model": "soul_default", "messages": [{"role": "user", "content": "Hello."}]}
    headers = headers | {"Idempotency-Key": "first"}
    url = f"{server.url}/v1/chat/completions"
    server.http.post(url, json=body, headers=headers).raise_for_status()


def finish_jobs(server, model):
    """One is acknowledged, and so expires. The other is kept."""
    for path in (start_job(server, model, "echo built") for _ in range(2)):
        server.http.get(path, headers=SOUL, params={"wait_seconds": 30}).raise_for_status()
    first = server.get("/jobs", all=True)[1]["id"]
    server.http.post(f"/jobs/{first}/ack", headers=SOUL).raise_for_status()
    return path


def start_job(server, model, command):
    wait_until(lambda: not server.get("/status")["turns"], "the last job's notice to be answered")
    model.queue_replies(build_shell_reply(f"santi job create build '{command}'"))
    server.send_and_wait(server.create_strand(), "Build it.")
    return f"/jobs/{server.get('/jobs', all=True)[0]['id']}"


def register_integrations(server):
    digest = hashlib.sha256(TOKEN.encode()).hexdigest()
    server.post("/downstreams", {"id": "chat", "prefix": "chat:", "digest": digest})
    with server.create_client(TOKEN) as client:
        for name in ("kept", "ended"):
            item = {"soul": "soul_default", "label": f"chat:{name}", "text": "Hi.", "request": name}
            receipt = client.post("/ingest?wait_seconds=30", json=item).raise_for_status().json()
    server.call_api("DELETE", f"/strands/{receipt['strand']}")
    hook = {"adaptor": "github", "soul": "soul_default", "credential": "FROZEN_SECRET"}
    server.post("/webhooks", hook | {"name": "issues"})
    return ["/downstreams", "/webhooks"]


def exchange_mail(server, model):
    def call_mail_verb(verb, project, **fields):
        response = server.post(f"/mail/{verb}", {"project_id": project, **fields})["axi"]
        assert response["ok"], response
        return response

    def send_mail(project):
        sender = {"from": f"Mainline - {project}"}
        return call_mail_verb(
            "send", project, to=["Track 1 - Work"], subject="Plan", body="Go.", **sender
        )

    call_mail_verb("init", None, admin="admin")
    for project in ("Work", "Gone", TOMBSTONED_PROJECT):
        call_mail_verb("setup", project)
        call_mail_verb("register", project, address=f"Mainline - {project}")
        call_mail_verb("grant", project, by="admin", cross_project=True)
    call_mail_verb("register", "Work", address="Track 1 - Work")
    send_mail("Gone")
    for project in ("Gone", TOMBSTONED_PROJECT):
        call_mail_verb("archive", project, by=f"Mainline - {project}")
    call_mail_verb("tombstone", "Gone", by="admin", yes=True)
    # The second address is not registered yet, so its watcher stays pending.
    for address in ("Track 1 - Work", "Track 2 - Work"):
        path = f"/strands/{server.create_strand()}/environment"
        for name, value in {"PROJECT": "Work", "ADDRESS": address, "AUTOSTART": "1"}.items():
            server.post(path, {"name": f"SANDESH_{name}", "value": value})
    for _ in range(2):  # The second wake exceeds max_wakes, and is deferred.
        message_id = send_mail("Work")["id"]
        wait_until(lambda: not server.get("/status")["turns"], "the wake to be answered")
    reply = call_mail_verb(
        "reply", "Work", parent_id=message_id, body="Gone.", **{"from": "Track 1 - Work"}
    )
    thread = {"project_id": "Work", "msg_id": reply["id"], "all_bodies": True}
    return [{"method": "POST", "url": "/mail/thread", "json": thread}]


def start_unfinished_work(server, model):
    model.queue_replies(build_error_reply(400))
    assert (
        server.send_and_wait(server.create_strand(), "This fails.")["receipt"]["state"]
        == "turn_failed"
    )
    start_job(server, model, "until [ -e release ]; do sleep 0.1; done")
    start_stalled_tree(server, model, background=False)
    strand = server.create_strand()
    start_hanging(server, model, strand)
    server.post("/schedules", {"strand": strand, "text": "Look up.", "every_seconds": 86400})
    server.post("/schedules", {"strand": strand, "text": "Now.", "in_seconds": 1})
    wait_until(lambda: server.get(f"/strands/{strand}/inbox"), "the schedule to be delivered")


def start_hanging(server, model, strand):
    request_count = len(model.requests)
    model.queue_replies(build_stalled_reply("Half a"))
    server.send(strand, "Take your time.")
    wait_until(lambda: len(model.requests) > request_count, "the model to be asked")
