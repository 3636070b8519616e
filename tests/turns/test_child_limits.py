"""A child on a real server has no more than its owner: variables, paths, scope, lane and caps."""

import json
import sys

import pytest

from santi.sandbox.support import detect_support
from tests.mail.project import MailProject
from tests.sandbox.harness import SECRET, create_files
from tests.support.model import ScriptedModel, build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.tools.mcp.helpers import build_mcp_table
from tests.tools.mcp.test_mcp import SLOW_SERVER_PATH
from tests.turns.test_agents import (
    build_spawn_reply,
    echo_inputs,
    get_strand,
    list_children,
    script_tasks,
)

requires_sandbox = pytest.mark.skipif(not detect_support().is_available, reason="No sandbox here.")
CHILD_SOUL = "soul_default"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("children").resolve()
    create_files(directory, "user/.ssh/id_dummy", "user/notes/note", "data/sibling")
    variables = {"HOME": str(directory / "user")}
    config = f'[agents]\nsouls = ["{CHILD_SOUL}"]\n[paths]\ndatabase = "{directory}/data/db"\n'
    config += build_mcp_table("slow", command=sys.executable, args=[SLOW_SERVER_PATH])
    with (
        ScriptedModel() as model,
        Server(directory / "home", model, config=config, env=variables) as server,
    ):
        server.model = model
        yield server


def create_root(server, **settings):
    soul = server.post("/souls", {})["id"]
    server.call_api("PATCH", f"/souls/{soul}", settings)
    return soul, server.create_strand(soul)


def declare_variables(server, path, **variables):
    for name, value in variables.items():
        server.post(f"{path}/environment", {"name": name, "value": value})


def run_in_child(server, root, command, **spawn_arguments):
    """Return the shell result of a child of `root`, and the child's last model request."""
    script_tasks(
        server.model,
        root=[build_spawn_reply("work", **spawn_arguments), build_text_reply("done")],
        work=[build_shell_reply(command), echo_inputs],
    )
    server.send_and_wait(root, "root")
    request = server.model.requests[-2]
    return json.loads(request.messages[-1].text), request


def test_child_of_another_soul_has_only_the_variables_and_mail_tools_of_its_owner(server):
    soul, root = create_root(server)
    declare_variables(server, f"/souls/{soul}", SHARED="same", LEVEL="reader")
    variables = {"SHARED": "same", "LEVEL": "writer", "PRIVATE": "x", "SANDESH_PROJECT": "Demo"}
    declare_variables(server, f"/souls/{CHILD_SOUL}", **variables)
    command = 'echo "$SHARED,$LEVEL,$PRIVATE,$SANDESH_PROJECT"'
    result, request = run_in_child(server, root, command, soul=CHILD_SOUL)
    assert result["stdout"] == "same,,,\n"
    assert set(request.tools) == set(server.model.requests[-1].tools)


def test_child_does_not_regain_a_variable_that_its_owner_overrides(server):
    soul, root = create_root(server)
    declare_variables(server, f"/souls/{soul}", SHARED="same", LEVEL="writer")
    declare_variables(server, f"/strands/{root}", LEVEL="reader")
    assert run_in_child(server, root, 'echo "$SHARED,$LEVEL"')[0]["stdout"] == "same,\n"


def test_child_has_an_mcp_tool_only_if_its_owner_has_it(server):
    for root, has_tool in ((server.create_strand(), True), (create_root(server)[1], False)):
        _, request = run_in_child(server, root, "true", soul=CHILD_SOUL)
        assert ("slow__slow" in request.tools) == has_tool


def test_child_does_not_watch_its_souls_address(server):
    project, (soul, root) = MailProject(server, "Team"), create_root(server)
    project.declare_variables(soul, PROJECT=project.id, ADDRESS=project.mainline, AUTOSTART="1")
    fork = server.post(f"/strands/{root}/fork")["strand"]["id"]  # A fork does not watch it either.
    server.model.queue_replies(build_spawn_reply("work"), *[build_text_reply("done")] * 2)
    server.send_and_wait(fork, "root")
    assert list_children(server, fork)
    assert project.list_watched_addresses() == []


def test_child_shares_the_lane_of_its_owner(server):
    script_tasks(
        server.model, root=[build_spawn_reply("work"), echo_inputs], work=[build_text_reply("done")]
    )
    body = {"soul": CHILD_SOUL, "label": "shop:a", "text": "root", "request": "first"}
    with server.create_client(server.register_zone("shop")) as client:
        root = client.post("/ingest", json=body).raise_for_status().json()["strand"]
    [child] = wait_until(lambda: list_children(server, root))
    assert child["lane"] == get_strand(server, root)["lane"] is not None
    wait_until(lambda: get_strand(server, root)["state"] == "idle")


def test_child_works_in_its_owners_directory(server):
    directory = str(server.home.parent / "user/notes")
    _, root = create_root(server, directory=directory)
    result, _ = run_in_child(server, root, "pwd", soul=CHILD_SOUL)
    assert result["stdout"] == f"{directory}\n"


@requires_sandbox
def test_owners_grant_of_a_parent_directory_does_not_open_a_credential_store(server):
    user_home = server.home.parent / "user"
    paths = [str(user_home / ".ssh"), str(user_home / "notes")]
    server.call_api("PATCH", f"/souls/{CHILD_SOUL}", {"writable_paths": paths})
    _, root = create_root(server, writable_paths=[str(user_home)])
    command = f"cat {paths[0]}/id_dummy; touch {paths[1]}/new && echo written"
    result, _ = run_in_child(server, root, command, soul=CHILD_SOUL)
    assert result["stdout"] == "written\n"


@requires_sandbox
def test_markers_of_a_database_outside_the_home_are_denied(server):
    data = server.home.parent / "data"
    assert list(data.glob("db-mark-*"))
    command = f"cat {data}/sibling; for f in {data}/db-mark-*; do cat $f || : >>$f && echo $f; done"
    assert run_in_child(server, create_root(server)[1], command)[0]["stdout"] == SECRET


@requires_sandbox
@pytest.mark.parametrize("is_same_soul", [True, False])
def test_childs_token_covers_its_soul_only_if_its_owners_does(server, is_same_soul):
    soul, root = create_root(server)
    child_soul = soul if is_same_soul else CHILD_SOUL
    command = f"santi strand get {server.create_strand(child_soul)}"
    result, _ = run_in_child(server, root, command, soul=child_soul)
    assert ("This token covers only strand" in result["stderr"]) != is_same_soul
    assert (result["exit_code"] == 0) == is_same_soul


def test_child_of_another_soul_waits_at_the_cap_of_its_roots_soul(server):
    soul, root = create_root(server, daily_tokens=10)
    spawn = ("spawn_agent", {"task": "work", "soul": CHILD_SOUL})
    script_tasks(
        server.model,
        root=[build_text_reply("", calls=[spawn], usage=(10, 1)), echo_inputs],
        work=[build_text_reply("the answer")],
    )
    sent = server.send(root, "root")
    child = wait_until(lambda: list_children(server, root))[0]["id"]
    wait_until(lambda: get_strand(server, child)["state"] == "waiting")
    turn = server.get(f"/turns/{get_strand(server, child)['turn']}")
    assert turn["waiting"]["reason"] == "token_cap"
    server.call_api("PATCH", f"/souls/{soul}", {"daily_tokens": None})
    assert "the answer" in server.wait_for_receipt(sent)["reply"]
