"""Run the README and the quick starts, and check the manual's links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.model import build_text_reply
from tests.support.programs import require_program
from tests.support.server import BIN_DIRECTORY, Server

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "bench/README.md"]


def test_quick_start_commands_succeed(tmp_path):
    start, commands = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        :2
    ]
    assert start.startswith("make run")
    # Simulates a checkout with dependencies installed and without the developer's `.env`.
    (tmp_path / ".venv").symlink_to(sys.prefix)
    make = ["make", "-sn", "-f", ROOT / "Makefile", "--assume-old=.venv/.run", "run"]
    recipe = subprocess.check_output(make, text=True, cwd=tmp_path)
    server = Server(tmp_path, command=["sh", "-c", f"exec {recipe}"])
    (tmp_path / "santi.toml").unlink()

    with server:
        env = server.env | {"SANTI_API_URL": server.url}
        output = subprocess.check_output(
            ["bash", "-ec", commands], env=env, cwd=tmp_path, text=True
        )
        (strand,) = server.get("/strands")
        question, reply = server.list_message_texts(strand["id"])

    assert question == "$ uname -s" and "Linux" in reply
    assert output.strip() == reply.strip()


def test_quick_start_page_sets_up_each_use(server, model, tmp_path_factory):
    require_program("curl")
    require_program("jq")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/quickstart.md").read_text(), re.DOTALL)
    project_directory = tmp_path_factory.mktemp("project")
    model.default = lambda request: build_text_reply("the reply")
    env = server.env | {"SANTI_API_URL": server.url, "PATH": f"{BIN_DIRECTORY}:{os.defpath}"}

    for commands in blocks:
        output = subprocess.check_output(
            ["bash", "-eo", "pipefail", "-c", commands], env=env, cwd=project_directory, text=True
        )
        assert "the reply" in output.splitlines()

    assert len(blocks) == 3
    assert server.get("/strands", soul="coder")[0]["directory"] == str(project_directory)
    assert len(server.get("/schedules", strand="daily")) == 1
    assert server.get("/strands", soul="support")[0]["label"] == "shop:customer-1"


@pytest.mark.parametrize("target", ["run", "test"])
@pytest.mark.parametrize(
    ("interpreter", "remedy"), [("python3", "PYTHON="), (".venv/bin/python", "Delete .venv")]
)
def test_make_with_older_python_prints_one_line(tmp_path, target, interpreter, remedy):
    older_python = tmp_path / interpreter
    older_python.parent.mkdir(parents=True, exist_ok=True)
    older_python.write_text("#!/bin/sh\necho Python 3.9.2\n")
    older_python.chmod(0o755)
    make = ["make", "-f", ROOT / "Makefile", target]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    result = subprocess.run(make, env=env, cwd=tmp_path, capture_output=True, text=True)

    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert "needs Python 3.15" in line and "3.9.2" in line and remedy in line
    assert not (tmp_path / ".venv/pyvenv.cfg").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
