"""The progress of an index build, in the API and in `santi search`."""

import shutil

from tests.cli.runner import CliRunner
from tests.search.slow_server import create_slow_server


def test_progress_is_shown_only_on_a_terminal(tmp_path):
    with create_slow_server(tmp_path) as server, CliRunner(server.url) as santi:
        for text in ("needle", "haystack"):
            server.send_and_wait(server.create_strand(), text)
        response = server.get("/search", query="needle", wait_seconds=0)
        assert (response["hits"], 0 < response["indexing_percent"] < 100) == ([], True)
        assert server.http.get("/search?query=needle&wait_seconds=-1").status_code == 400

        terminal = santi.open_terminal("search", "needle")
        assert terminal.wait_for_exit() == 0
        assert b"Indexing transcripts: 50%" in terminal.raw
        assert "[needle]" in terminal.text
        assert "Indexing" not in terminal.text

        shutil.rmtree(tmp_path / "search")
        result = santi.run("search", "needle")
        assert ("[needle]" in result.stdout, result.stderr) == (True, "")
