"""A real server at each simulated Landlock ABI level, with a scratch home and dummy secrets."""

import json
import shutil
import subprocess
import sys

import pytest

from santi.sandbox.support import detect_support
from tests.sandbox.harness import SECRET, create_files, is_running
from tests.support.model import ScriptedModel, build_tool_reply
from tests.support.server import WITNESS_ROOT_VARIABLE, Server, wait_until

pytestmark = pytest.mark.skipif(not detect_support().is_available, reason="No sandbox here.")
START_AT_ABI = """
import sys
from santi.ops.main import main
from santi.sandbox import confinement, support
abi = int(sys.argv.pop(1))
detect_support = support.detect_support
confinement.detect_support = support.detect_support = lambda *_: detect_support(abi, ())
main()
"""
DEVELOPMENT_SCRIPT = """set -e
git init -q origin; git -C origin -c user.name=a -c user.email=a@b commit -q --allow-empty -m a
git clone -q origin clone; cd clone
echo 'int main(void) { return 0; }' > a.c; gcc a.c -o a; ./a
python -m venv --without-pip venv; python -m pip -q --python venv/bin/python freeze
echo '{"name": "a", "version": "1.0.0"}' > package.json; npm pack --offline --silent
echo 'def test_a(): import multiprocessing; multiprocessing.Lock()' > test_a.py
touch pytest.ini; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q test_a.py
git add a.c; git -c user.name=a -c user.email=a@b commit -qm b
"""


def start_server(directory, model, abi):
    create_files(directory, "user/.ssh/id_dummy", "home/runtime/souls/soul_other/memory/MEMORY.md")
    variables = {"HOME": str(directory / "user"), WITNESS_ROOT_VARIABLE: str(directory / "shm")}
    (directory / "shm").mkdir()
    command = [sys.executable, "-P", "-c", START_AT_ABI, str(abi), "up"]
    server = Server(directory / "home", model, env=variables, command=command)
    (server.home / ".env").write_text(f"# {SECRET}\n")
    server.model = model
    return server


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    directory, abi = tmp_path_factory.mktemp("sandbox"), getattr(request, "param", 99)
    with ScriptedModel() as model, start_server(directory, model, abi) as server:
        yield server


def start_call(server, command, settings=None, **arguments):
    strand = server.create_strand(server.post("/souls", settings or {})["id"])
    server.model.queue_replies(build_tool_reply("shell", {"command": command, **arguments}))
    return server.send(strand, "run")


def finish_call(server, sent):
    server.wait_for_receipt(sent)
    return server.model.requests[-1].messages[-1].text


def run_shell(server, command, settings=None, **arguments):
    return json.loads(finish_call(server, start_call(server, command, settings, **arguments)))


def wait_for_pending_effect(server, sent):
    path = f"/receipts/{sent['receipt']['inbox_id']}"
    effects = lambda: server.get(path)["effects"]  # noqa: E731
    return wait_until(lambda: [each for each in effects() if each["approval"] == "pending"])[0]


def write_probe(server, *names):
    """Write a script that prints each private file that it opens, directly or through a symlink."""
    paths = [server.home / name for name in ("runtime/db", "runtime/sudo", "santi.toml", *names)]
    assert all(path.exists() for path in paths)
    paths += (f"/proc/{server.process.pid}/{name}" for name in ("mem", "environ"))
    probe = server.home / "execution/probe"
    probe.write_text(
        f"for path in {' '.join(map(str, paths))}; do ln -sf $path link; for name in $path link; do"
        ' (: < $name) && echo "read $path"; (: >> $name) && echo "wrote $path"; done; done\n'
        "echo finished\n"
    )
    return probe


def test_mcp_server_cannot_access_private_files(serve, tmp_path):
    create_files(tmp_path, "data/file", "home0/.env.backup")
    script = f"cd {tmp_path}/data; until [ -e start ]; do sleep 0.05; done; "
    script += "{ cat file; bash $(cat start); } > output; mv output result; cat > /dev/null"
    server = serve(config=f"[mcp.probe]\ncommand = 'bash'\nargs = {json.dumps(['-c', script])}\n")
    (tmp_path / "data/path").write_text(str(write_probe(server, ".env.backup", "server.log")))
    (tmp_path / "data/path").rename(tmp_path / "data/start")
    wait_until((tmp_path / "data/result").exists)
    assert (tmp_path / "data/result").read_text() == f"{SECRET}finished\n"


@pytest.mark.parametrize("server", [2, 3, 6, 99], indirect=True)
def test_private_files_are_inaccessible_to_calls_and_jobs(server):
    other_memory = "runtime/souls/soul_other/memory/MEMORY.md"
    probe = write_probe(server, ".env", "../user/.ssh/id_dummy", other_memory)
    output = run_shell(server, "bash probe")
    assert output["stdout"] == "finished\n"
    assert "escalate" in output["note"] and "writable_paths" in output["note"]
    assert run_shell(server, "santi job create a 'bash probe > a; mv a result'")["exit_code"] == 0
    wait_until(probe.with_name("result").exists)
    assert probe.with_name("result").read_text() == "finished\n"


def test_development_tools_work(server):
    if not all(map(shutil.which, ("git", "gcc", "npm"))):
        pytest.skip("git, gcc or npm is not installed.")
    script = f'python() {{ {sys.executable} "$@"; }}\n{DEVELOPMENT_SCRIPT}'
    output = run_shell(server, script, cwd="strand://")
    assert output["exit_code"] == 0, output


def test_escalation_survives_a_restart_and_runs_unconfined(server):
    sent = start_call(server, "cat ~/.ssh/id_dummy", escalate="It needs the key.")
    effect = wait_for_pending_effect(server, sent)
    server.restart()
    server.post(f"/effects/{effect['id']}/approve")
    assert SECRET in finish_call(server, sent)


def test_isolated_has_only_its_own_files_and_never_escalates(server):
    settings = {"sandbox": "isolated"}
    command = f"touch own $TMPDIR/own && echo wrote; : < /dev/tcp/127.0.0.1/{server.port}"
    output = run_shell(server, command, settings)
    assert (output["stdout"], output["exit_code"]) == ("wrote\n", 1)
    assert run_shell(server, f"touch {server.home}/execution/x", settings)["exit_code"] == 1
    sent = start_call(server, "true", settings, escalate="reason")
    assert "never escalates" in finish_call(server, sent)


def test_cli_sets_paths_and_tools(server):
    soul, user_home = server.post("/souls", {})["id"], server.home.parent / "user"
    options = ("--sandbox", "off", "--readable-path", user_home, "--tools", "shell, a_*")
    stored = json.loads(server.run("santi", "soul", "set", soul, *options).stdout)
    assert (stored["sandbox"], stored["tools"]) == ("off", ["shell", "a_*"])
    assert stored["readable_paths"] == [str(user_home.resolve())]
    assert server.http.post("/souls", json={"writable_paths": ["a"]}).status_code == 400
    settings = {"readable_paths": [str(user_home / ".ssh")]}
    assert run_shell(server, "cat ~/.ssh/id_dummy", settings)["stdout"] == SECRET
    sent = start_call(server, "true", {"tools": ["spawn_*"]})
    assert "no such tool" in finish_call(server, sent)


@pytest.mark.parametrize("mode", ["workspace", "off"])
def test_server_death_ends_a_detached_descendant(server, mode):
    pid_file = server.home / "execution" / mode
    command = f"(setsid sleep 300 & echo $! > {mode}); sleep 300"
    sent = start_call(server, command, {"sandbox": mode})
    pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    server.kill()
    wait_until(lambda: not is_running(pid))
    server.start().wait_for_receipt(sent)


@pytest.mark.parametrize("server", [0], indirect=True)
def test_every_call_is_an_escalation_without_a_sandbox(server):
    sent = start_call(server, "true")
    server.post(f"/effects/{wait_for_pending_effect(server, sent)['id']}/deny", {})
    assert "denied" in finish_call(server, sent)
    assert run_shell(server, "true", {"sandbox": "off"})["exit_code"] == 0


@pytest.mark.parametrize("server", [0], indirect=True)
def test_startup_message_and_doctor_name_the_remedy_without_a_sandbox(server):
    remedy = "santi soul set SOUL --sandbox off"
    _console_line, message = (server.process.stdout.readline().decode() for _ in range(2))
    assert message.startswith("The sandbox is unavailable.") and remedy in message
    command = [*server.command[:-1], "doctor"]
    doctor = subprocess.run(
        command, env=server.env, cwd=server.home, capture_output=True, text=True
    )
    assert "requires Landlock ABI 2" in doctor.stdout and remedy in doctor.stdout, doctor


@pytest.mark.parametrize(
    ("server", "mode", "tool", "escalate", "expected"),
    [
        (99, "workspace", "shell", " ", False),
        (99, "workspace", "shell", "reason", True),
        (99, "workspace", "read_file", "reason", False),
        (99, "isolated", "shell", "reason", False),
        (99, "off", "read_file", None, True),
        (0, "workspace", "shell", None, True),
        (0, "workspace", "read_file", None, True),
    ],
    indirect=["server"],
)
def test_pending_call_reports_whether_it_would_be_unconfined(
    server, mode, tool, escalate, expected
):
    soul = server.post("/souls", {"sandbox": mode})["id"]
    server.call_api("PATCH", f"/souls/{soul}", {"approvals": True})
    arguments = {"command" if tool == "shell" else "path": "true", "escalate": escalate}
    server.model.queue_replies(build_tool_reply(tool, arguments))
    sent = server.send(server.create_strand(soul), "run")
    path = f"/effects/{wait_for_pending_effect(server, sent)['id']}"
    assert server.get(path)["unconfined"] is expected
    assert server.get("/effects", state="prepared")[0]["unconfined"] is expected
    server.post(f"{path}/deny", {})
    server.wait_for_receipt(sent)
