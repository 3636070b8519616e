"""Sub-agents on a real server: results, stops, limits, permissions, crashes and restores."""

import re
import shutil
import signal
import threading

from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import Server, wait_until


def build_spawn_reply(*tasks, **arguments):
    return build_text_reply("", calls=[("spawn_agent", {"task": t, **arguments}) for t in tasks])


def script_tasks(model, **replies_by_task):
    """Reply by a strand's first message and its count of replies. The last reply repeats."""

    def select_reply(request):
        replies = replies_by_task[request.messages[0].text.split()[-1].rstrip("0123456789")]
        index = sum(message.role == "assistant" for message in request.messages)
        reply = replies[min(index, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    model.default = select_reply


def echo_inputs(request):
    texts = [message.text for message in request.messages[1:] if message.role != "assistant"]
    return build_text_reply("\n".join(texts))


def list_children(server, strand):
    return server.get("/strands", owner=strand)


def get_strand(server, strand):
    return server.get(f"/strands/{strand}")["strand"]


def test_children_run_concurrently_and_return_replies_and_failures(shared):
    gate = threading.Event()
    script_tasks(
        shared.model,
        root=[build_spawn_reply("work", "fail", name="helper"), echo_inputs],
        work=[build_text_reply("the answer", gate=gate, usage=(7, 3))],
        fail=[build_error_reply(400)],
    )
    root = shared.create_strand()
    sent = shared.send(root, "root")
    wait_until(lambda: len(shared.model.requests) >= 3)
    wait_until(lambda: get_strand(shared, root)["state"] == "waiting")
    gate.set()
    assert shared.wait_for_receipt(sent)["state"] == "completed"
    worker, failed = list_children(shared, root)
    reply = shared.list_message_texts(root)[-1]
    assert f"{worker['id']} (helper) completed:\nthe answer" in reply
    assert f"{failed['id']} (helper) failed:" in reply
    assert (worker["owner"]["strand"], worker["owner"]["turn"]) == (root, sent["turn"]["id"])
    assert worker["parent"] is None


def test_background_child_wakes_its_parent_and_can_be_continued_and_stopped(shared):
    gate, root = threading.Event(), shared.create_strand()

    def call_tool(name, **arguments):
        shared.model.queue_replies(build_tool_reply(name, arguments))
        return shared.send_and_wait(root, "next")["reply"]

    script_tasks(
        shared.model,
        root=[build_spawn_reply("work", background=True), echo_inputs],
        work=[build_text_reply("first", gate=gate), build_stalled_reply()],
    )
    reply = shared.send_and_wait(root, "root")["reply"]
    child = list_children(shared, root)[0]["id"]
    assert child in reply
    gate.set()
    wait_until(lambda: len(shared.list_message_texts(root)) == 4)
    assert shared.list_message_texts(root)[-1].count("completed:\nfirst") == 1
    assert "is not your child" in call_tool("stop_agent", strand=root)
    call_tool("message_agent", strand=child, text="continue")
    wait_until(lambda: shared.model.open_stream_count == 1)
    wait_until(lambda: any("continue" in each.last_text for each in shared.model.requests))
    assert f"Stopped {child}." in call_tool("stop_agent", strand=child)
    wait_until(lambda: get_strand(shared, child)["state"] == "idle")
    assert get_strand(shared, root)["pending"] == 0
    assert "The owning agent stopped" in shared.list_message_texts(child)[-1]


def test_limits_are_tool_errors_and_one_slot_serves_a_tree(serve, model):
    limits = "max_depth = 2\nmax_children = 2\nmax_descendants = 3\n"
    server = serve(config=f"[turns]\nprovider_calls = 1\n[agents]\n{limits}")
    script_tasks(
        model,
        root=[build_spawn_reply("mid", "mid", "mid"), echo_inputs],
        mid=[build_spawn_reply("leaf", "leaf"), echo_inputs],
        leaf=[build_spawn_reply("leaf"), echo_inputs],
        soul=[build_spawn_reply("leaf", soul=server.post("/souls", {})["id"]), echo_inputs],
    )
    reply = server.send_and_wait(server.create_strand(), "root")["reply"]
    assert all(f"agents.{limit.replace(' ', '')}" in reply for limit in limits.splitlines())
    assert "agents.souls" in server.send_and_wait(server.create_strand(), "soul")["reply"]


def test_ten_children_report_once_across_sigkills(server, model):
    gates = [threading.Event() for _ in range(10)]

    def answer_task(request):
        index = int(request.messages[0].text[-1])
        return build_text_reply(f"result-{index}", gate=gates[index])

    tasks = [f"work{index}" for index in range(10)]
    script_tasks(model, root=[build_spawn_reply(*tasks), echo_inputs], work=[answer_task])
    root = server.create_strand()
    sent = server.send(root, "root")
    wait_until(lambda: len(model.requests) == 11)
    for finished_count in (0, 3, 7):
        for gate in gates[:finished_count]:
            gate.set()
        wait_until(
            lambda count=finished_count: (
                sum(each["state"] == "idle" for each in list_children(server, root)) >= count - 1
            )
        )
        server.restart()
    for gate in gates:
        gate.set()
    assert server.wait_for_receipt(sent)["state"] == "completed"
    reply = server.list_message_texts(root)[-1]
    assert [reply.count(f"result-{index}") for index in range(10)] == [1] * 10
    assert len(list_children(server, root)) == 10


def start_stalled_tree(server, model):
    """Return a root that waits for a child, which has a background child of its own."""
    script_tasks(
        model,
        root=[build_spawn_reply("mid"), echo_inputs],
        mid=[build_spawn_reply("leaf", background=True), build_text_reply("delegated")],
        leaf=[build_stalled_reply("working")],
    )
    root = server.create_strand()
    server.send(root, "root")
    child = wait_until(lambda: list_children(server, root))[0]["id"]
    leaf = wait_until(lambda: list_children(server, child))[0]["id"]
    wait_until(lambda: "delegated" in server.list_message_texts(child))
    wait_until(lambda: any(each.last_text.endswith("leaf") for each in model.requests))
    return root, child, leaf


def test_stop_reaches_background_descendants_and_end_removes_them(shared):
    root, child, leaf = tree = start_stalled_tree(shared, shared.model)
    assert shared.post(f"/strands/{root}/stop")["accepted"]
    strands = [get_strand(shared, each) for each in tree]
    assert [(each["state"], each["pending"]) for each in strands] == [("idle", 0)] * 3
    assert strands[0]["descendant_usage"]["input"] >= strands[1]["usage"]["input"] > 0
    assert f"{child} was stopped" in shared.send_and_wait(root, "status")["reply"]
    shared.call_api("DELETE", f"/strands/{root}")
    assert [shared.http.get(f"/strands/{each}").status_code for each in (child, leaf)] == [404] * 2


def test_stop_with_jobs_cancels_a_childs_job_without_waking_it(shared):
    script_tasks(
        shared.model,
        root=[build_spawn_reply("job"), echo_inputs],
        job=[build_shell_reply("santi job create nap 'sleep 60'"), echo_inputs],
    )
    root = shared.create_strand()
    reply = shared.send_and_wait(root, "root")["reply"]
    job_id = re.search(r"job_\w+", reply)[0]
    assert shared.run("santi", "strand", "stop", root, "--jobs").returncode == 0
    wait_until(lambda: list_children(shared, root)[0]["deferred"])
    job = shared.run("santi", "--soul", "soul_default", "job", "get", job_id)
    assert "cancelled" in job.stdout
    assert len(shared.model.requests) == 4


def test_a_restored_tree_is_held_and_resumes_from_its_root(serve, model, tmp_path):
    original = serve(config="[server]\ngrace = 0\n")
    tree = start_stalled_tree(original, model)
    original.stop(signal.SIGTERM)
    shutil.copytree(original.home / "runtime", tmp_path / "copy" / "runtime")
    model.default = lambda request: build_text_reply("resumed")
    with Server(tmp_path / "copy", model) as restored:
        assert all(get_strand(restored, each)["held"] for each in tree)
        restored.post(f"/strands/{tree[0]}/drive")
        ending = f"Agent {tree[1]} completed:\nresumed"
        wait_until(lambda: ending in restored.list_message_texts(tree[0]))
        assert not any(get_strand(restored, each)["held"] for each in tree)


def test_driving_a_restored_root_does_not_retry_a_reported_failure(server, model, tmp_path):
    script_tasks(
        model,
        root=[build_spawn_reply("mid"), echo_inputs],
        mid=[build_spawn_reply("leaf"), build_error_reply(400)],
        leaf=[build_text_reply("done")],
    )
    root = server.create_strand()
    assert "failed" in server.send_and_wait(root, "root")["reply"]
    child = list_children(server, root)[0]["id"]
    leaf = list_children(server, child)[0]["id"]
    server.post(f"/strands/{leaf}/pause")
    server.send(leaf, "pending work, for which its ancestors are held")
    server.stop()
    shutil.copytree(server.home / "runtime", tmp_path / "copy" / "runtime")
    with Server(tmp_path / "copy", model) as restored:
        before = get_strand(restored, child)
        restored.post(f"/strands/{root}/drive")
        after = get_strand(restored, child)
        assert (before["held"], after["held"], after["next"]) == (True, False, before["next"])


def test_child_of_another_soul_has_its_roots_approvals_tools_and_usage(serve, model):
    server = serve(config='[agents]\nsouls = ["soul_default"]\n')
    soul = server.post("/souls", {})["id"]
    settings = {"approvals": True, "tools": ["spawn_agent", "shell"]}
    server.call_api("PATCH", f"/souls/{soul}", settings)
    script_tasks(
        model,
        root=[build_spawn_reply("work", soul="soul_default"), echo_inputs],
        work=[build_shell_reply("true"), echo_inputs],
    )
    root = server.create_strand(soul)
    sent = server.send(root, "root")

    def approve_call(path):
        wait_until(lambda: re.search(f"on {path} is waiting", server.http.get("/errors").text))
        pending = server.http.get("/effects", params={"state": "prepared"}).text
        server.post(f"/effects/{re.search('effect_[0-9a-f]{32}', pending)[0]}/approve")

    approve_call(root)
    approve_call(rf"{root} > ss_\w+")
    assert server.wait_for_receipt(sent)["state"] == "completed"
    assert all(set(each.tools) == set(settings["tools"]) for each in model.requests)
    assert server.get("/usage", soul="soul_default") == []


def test_spawn_is_not_run_for_a_soul_without_the_tool(shared):
    soul = shared.post("/souls", {})["id"]
    shared.call_api("PATCH", f"/souls/{soul}", {"tools": ["shell"]})
    script_tasks(shared.model, root=[build_spawn_reply("work"), echo_inputs])
    root = shared.create_strand(soul)
    assert "no such tool" in shared.send_and_wait(root, "root")["reply"]
    assert list_children(shared, root) == []


def test_repeated_spawns_with_a_response_schema_are_not_repeated_calls(shared):
    spawn_reply = build_spawn_reply("work", response_schema={"type": "object"})
    script_tasks(
        shared.model,
        root=[*[spawn_reply] * 6, build_text_reply("done")],
        work=[build_text_reply("{}")],
    )
    assert shared.send_and_wait(shared.create_strand(), "root")["reply"] == "done"


def test_invalid_spawns_get_errors_beside_a_valid_one(shared):
    arguments = [{"task": " "}, {"task": "work"}, {"task": "work", "provider": "absent"}, {}]
    calls = [("spawn_agent", each) for each in arguments]
    script_tasks(
        shared.model,
        root=[build_text_reply("", calls=calls), echo_inputs],
        work=[build_text_reply("the answer")],
    )
    root = shared.create_strand()
    reply = shared.send_and_wait(root, "root")["reply"]
    assert [reply.count(each) for each in ("Invalid arguments", "Not run", "the answer")] == [
        2,
        1,
        1,
    ]
    assert len(list_children(shared, root)) == 1


def test_stop_of_an_idle_root_is_accepted_for_a_paused_child(shared):
    script_tasks(
        shared.model,
        root=[build_spawn_reply("work"), echo_inputs],
        work=[build_text_reply("done")],
    )
    root = shared.create_strand()
    shared.send_and_wait(root, "root")
    child = list_children(shared, root)[0]["id"]
    shared.post(f"/strands/{child}/pause")
    shared.model.queue_replies(build_tool_reply("message_agent", {"strand": child, "text": "more"}))
    shared.send_and_wait(root, "next")
    stops = [shared.post(f"/strands/{root}/stop") for _ in range(2)]
    assert [(each["accepted"], each["turn"]) for each in stops] == [(True, None), (False, None)]
