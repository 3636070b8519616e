from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from santi.operations import downstreams
from santi.turns import batch_throttle
from santi.turns.batch_throttle import BatchThrottle
from santi_estate.errors import ForbiddenError, UnauthorizedError
from santi_estate.integrity.store import Store
from santi_estate.records import receipts, souls, zones
from tests.estate.integrity.estates import DIGEST, TOKEN, create_estate


async def count_batches(monkeypatch, mock_clock, turn_lane):
    """Run 10 ms batches of the lane `flood:` for 1 s, while `turn_lane` starts turns."""
    batch_count = 0

    async def commit(ceremony):
        return ceremony(None)

    def apply_batch(txn):
        nonlocal batch_count
        batch_count += 1
        mock_clock.jump(0.01)

    monkeypatch.setattr(batch_throttle, "time", SimpleNamespace(monotonic=trio.current_time))
    throttle = BatchThrottle(SimpleNamespace(commit=commit))

    async def start_turns():
        while True:
            throttle.on_turn_started(SimpleNamespace(strand=SimpleNamespace(lane=turn_lane)))
            await trio.sleep(0.01)

    with trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_turns)
            await wait_all_tasks_blocked()
            while True:
                await throttle.commit_batch("flood:", apply_batch)
    return batch_count


async def test_batches_pause_only_for_turns_of_other_lanes(monkeypatch, autojump_clock):
    assert await count_batches(monkeypatch, autojump_clock, "flood:") >= 99
    assert 3 <= await count_batches(monkeypatch, autojump_clock, "other:") <= 20


@pytest.mark.parametrize("item_count", [1, 10], ids=["unthrottled", "throttled"])
async def test_ingest_uses_the_zone_as_of_its_commit(tmp_path, item_count):
    with Store(create_estate(tmp_path / "runtime")) as store:

        async def commit(ceremony):
            return store.write(ceremony)

        with store.read() as txn:
            principal = SimpleNamespace(zone=zones.ZONES.require(txn, "z"), token=TOKEN)
        estate = SimpleNamespace(commit=commit)
        runtime = SimpleNamespace(estate=estate, batch_throttle=BatchThrottle(estate))
        items = [zones.Ingest(souls.DEFAULT, "z:a", "hi", str(key)) for key in range(item_count)]

        store.write(zones.remove_zone, "z")
        store.write(zones.register_zone, "z", "z:", DIGEST, [store.write(souls.create_soul).id])
        results = await downstreams.ingest_messages(runtime, principal, items)
        assert [type(each) for each in results] == [ForbiddenError] * item_count

        store.write(zones.rotate_credential, "z", "0" * 64)
        with pytest.raises(UnauthorizedError):
            await downstreams.ingest_messages(runtime, principal, items)
        with store.read() as txn:
            assert list(receipts.RECEIPTS.scan(txn)) == []
