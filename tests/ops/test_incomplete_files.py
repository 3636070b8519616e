"""Copies of a live `runtime/` whose other files were read before `db`."""

import json
import shutil

import pytest

from tests.estate.integrity.test_restore import copy_server, run_doctor
from tests.estate.test_frozen import extract_estate
from tests.jobs.test_end_to_end import SOUL, run_in_shell
from tests.support.server import Server, wait_until

JOB = "santi job create build 'echo first; until [ -e go ]; do sleep 0.02; done; echo second'"


def list_file_findings(server):
    return [each for each in run_doctor(server)["findings"] if each["check"] == "files"]


@pytest.mark.parametrize("order", ["stamp_then_db", "db_then_log_then_result", "db_only"])
def test_a_log_older_than_its_record_is_reported(server, model, tmp_path, order):
    job_id = json.loads(run_in_shell(server, model, server.create_strand(), JOB)["stdout"])["job"][
        "id"
    ]
    path = f"/jobs/{job_id}"
    wait_until(lambda: server.http.get(f"{path}/logs", headers=SOUL).json()["data"])
    early = copy_server(server, tmp_path / "early", model)
    (server.home / "execution/go").touch()
    ended = server.http.get(path, headers=SOUL, params={"wait_seconds": 30}).json()
    assert ended["state"] == "succeeded"
    if order == "db_then_log_then_result":
        copy, result = early, f"runtime/jobs/{ended['stamp']}/result.json"
        shutil.copy(server.home / result, copy.home / result)
    else:
        copy = copy_server(server, tmp_path / "late", model)
        shutil.rmtree(copy.home / "runtime/jobs")
        if order == "stamp_then_db":
            shutil.copytree(early.home / "runtime/jobs", copy.home / "runtime/jobs")
    expected_text = "" if order == "db_only" else "first\n"

    with copy:
        page = copy.http.get(f"{path}/logs", headers=SOUL).json()
        assert not page.get("eof")
        assert page.get("data", "") == expected_text
        followed = copy.run("santi", "job", "logs", job_id, "--follow")
        assert (followed.stdout, followed.returncode != 0) == (expected_text, True)
        assert f"{len(expected_text)} of 13 bytes" in followed.stderr
        [finding] = list_file_findings(copy)
        assert (finding["severity"], "incomplete" in finding["message"]) == ("error", True)
        copy.http.post(f"{path}/ack", headers=SOUL).raise_for_status()
        assert [each["severity"] for each in list_file_findings(copy)] == ["warning"]
        shutil.copytree(
            server.home / "runtime/jobs", copy.home / "runtime/jobs", dirs_exist_ok=True
        )
        page = copy.http.get(f"{path}/logs", headers=SOUL).json()
        assert (page["data"], page["eof"]) == ("first\nsecond\n", True)
        assert list_file_findings(copy) == []


def test_a_log_without_a_recorded_size_is_judged_by_the_result_file(tmp_path):
    """Version 0.1.0 recorded no sizes."""
    extract_estate("frozen/format-1", tmp_path)
    with Server(tmp_path) as server:
        assert list_file_findings(server) == []
        for result in tmp_path.glob("runtime/jobs/*/result.json"):
            result.unlink()
        assert "predates the job's end" in list_file_findings(server)[0]["message"]


def test_an_output_object_older_than_its_result_is_reported(server, model, tmp_path):
    run_in_shell(server, model, server.create_strand(), "seq 20000")
    copy = copy_server(server, tmp_path / "copy", model)
    assert list_file_findings(copy) == []
    shutil.rmtree(copy.home / "runtime/buckets")
    [finding] = list_file_findings(copy)
    assert ".stdout.txt is missing" in finding["message"]
    copy.env["SANTI_RETENTION_OUTPUT_SECONDS"] = "0.001"
    assert list_file_findings(copy) == []
