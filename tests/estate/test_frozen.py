"""Every version must open the estates that earlier ones wrote. `freeze.py` makes them.

`released/0.1.0` is a second estate of format 1. The server of commit f9631a8 wrote it, with that
commit's `freeze.py` and one more step, like `frozen_workload.create_unknown_effect`.
"""

import json
import os
import signal
import tarfile
from pathlib import Path

import pytest

from santi_estate.integrity import formats
from santi_estate.integrity.schema import TABLES
from santi_estate.integrity.store import Store
from santi_estate.records import meta
from tests.ops.estates import run_deep_check
from tests.support.model import build_text_reply
from tests.support.server import Server, wait_until

DIRECTORY = Path(__file__).parent
RELEASED_ESTATE = "released/0.1.0"
ESTATES = ["frozen/format-1", RELEASED_ESTATE, "frozen/format-3"]


def extract_estate(name, home):
    """Return the responses that were recorded with the estate."""
    with tarfile.open(DIRECTORY / f"{name}.tar.xz") as tar:
        tar.extractall(home, filter="fully_trusted")
    return json.loads((DIRECTORY / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ESTATES)
def test_a_frozen_estate_serves_the_same_responses_and_accepts_sends(name, tmp_path, model):
    expected = extract_estate(name, tmp_path)
    with Server(tmp_path, model) as server:
        for each in expected["served"]:
            response = server.http.request(**each["request"]).raise_for_status().json()
            assert drop_new_fields(each["answer"], response) == each["answer"], each["request"]
        model.queue_replies(build_text_reply("Still here."))
        assert server.send_and_wait(expected["strand"], "Are you there?")["reply"] == "Still here."
    history = json.dumps(model.requests[-1].body)
    assert "We met." in history
    assert "counted" in history
    assert "Traceback" not in server.log
    assert not run_deep_check(tmp_path)


@pytest.mark.parametrize("name", [RELEASED_ESTATE, "frozen/format-3"])
def test_unfinished_work_resumes_and_an_unknown_effect_is_not_run_again(name, tmp_path, model):
    extract_estate(name, tmp_path)
    with Server(tmp_path, model) as server:
        (unknown,) = server.get("/effects", state="unknown")
        assert server.post("/strands/drive")["driven"]
        wait_until(
            lambda: any("Now." in json.dumps(request.body) for request in model.requests),
            "the pending inbox item to reach the model",
        )
        assert server.send_and_wait(unknown["effect"]["strand"], "Is it paid?")["reply"] == "ok"
        assert server.get("/effects", state="unknown") == [unknown]
    assert not (tmp_path / "execution/dispatched").exists()
    assert "Traceback" not in server.log
    assert not run_deep_check(tmp_path)


def test_features_added_after_the_release_work_on_its_records(tmp_path, model):
    strand = extract_estate(RELEASED_ESTATE, tmp_path)["strand"]
    with Server(tmp_path, model) as server:
        assert "This fails." in [turn["title"] for turn in server.get("/turns", failed=True)]
        soul = server.get(f"/strands/{strand}")["strand"]["soul"]
        server.call_api("PATCH", f"/souls/{soul}", {"name": "clerk"})
        server.call_api("PATCH", f"/strands/{strand}", {"name": "ledger"})
        fork = server.post("/strands/ledger/fork")["strand"]["id"]
        assert server.list_message_texts(fork) == server.list_message_texts(strand)
        assert strand in [hit["strand"] for hit in server.get("/search", query="Grüße")["hits"]]
        assert server.call_api("DELETE", "/souls/clerk")["removed"]
        assert server.get("/search", query="Grüße")["hits"] == []
        assert {each["soul"] for each in server.get("/strands")} == {"soul_default"}
    assert "Traceback" not in server.log
    assert not run_deep_check(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("source_format", formats.MIGRATIONS)
def test_a_sigkill_during_a_migration_changes_no_row(source_format, tmp_path):
    migrate = formats.MIGRATIONS[source_format]

    def migrate_and_kill(txn):
        migrate(txn)
        os.kill(os.getpid(), signal.SIGKILL)

    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    for home in (killed, uninterrupted):
        extract_estate(RELEASED_ESTATE, home)
    if not (child := os.fork()):
        try:
            formats.MIGRATIONS[source_format] = migrate_and_kill
            Store(killed / "runtime/db")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert read_migrated_rows(killed) == read_migrated_rows(uninterrupted)
    assert not run_deep_check(killed)


def read_migrated_rows(home):
    """Omit the `identity` table, which describes the file."""
    with Store(home / "runtime/db") as store, store.read() as txn:
        assert formats.read_format(txn) == meta.FORMAT
        return {name: list(table.scan(txn)) for name, table in TABLES.items() if name != "identity"}


def drop_new_fields(old, new):
    """`new`, without the fields that were added after `old` was frozen."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: drop_new_fields(old[name], new[name]) for name in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(drop_new_fields, old, new, strict=False))
    return new
