from contextlib import suppress

import pytest_trio
import trio
from trio.testing import wait_all_tasks_blocked

from santi.outbound.read_batching import BatchedStream, ReadBatcher


@pytest_trio.trio_fixture
def open_streams():
    sockets = []

    def open_pairs(stream_count):
        batcher, pairs = ReadBatcher(), []
        for _ in range(stream_count):
            sockets.extend(pair := trio.socket.socketpair())
            pairs.append((BatchedStream(trio.SocketStream(pair[0]), batcher), pair[1]))
            batcher.streams.add(pairs[-1][0])
        return pairs

    yield open_pairs
    for each in sockets:
        each.close()


async def collect_reads(stream, reads):
    with suppress(trio.ClosedResourceError):
        while True:
            reads.append(await stream.receive_some())


async def send_deltas(sender, *deltas):
    for delta in deltas:
        await sender.send(delta)
        await wait_all_tasks_blocked()


async def test_few_streams_read_each_delta_at_once(open_streams, nursery, mock_clock):
    (stream, sender), reads = open_streams(31)[0], []
    nursery.start_soon(collect_reads, stream, reads)
    await send_deltas(sender, b"a", b"b", b"c")
    assert reads == [b"a", b"b", b"c"]


async def test_many_streams_batch_all_but_a_lone_delta(open_streams, nursery, mock_clock):
    (stream, sender), reads = open_streams(32)[0], []
    nursery.start_soon(collect_reads, stream, reads)
    await wait_all_tasks_blocked()
    mock_clock.jump(1)
    await send_deltas(sender, b"a", b"b", b"c")
    assert reads == [b"a"]
    mock_clock.jump(0.04)
    await wait_all_tasks_blocked()
    assert reads == [b"a", b"bc"]


async def test_cancelling_a_timer_owner_wakes_its_sharers(mock_clock):
    batcher = ReadBatcher()
    async with trio.open_nursery() as sharers, trio.open_nursery() as owner:
        owner.start_soon(batcher.wait_for_interval)
        await wait_all_tasks_blocked()
        sharers.start_soon(batcher.wait_for_interval)
        await wait_all_tasks_blocked()
        owner.cancel_scope.cancel()
        await wait_all_tasks_blocked()
        assert not sharers.child_tasks
