"""Batching of `AsyncClient.ingest`, under Trio and asyncio."""

from uuid import uuid4

import anyio
import msgspec
import pytest

from santi_client import AsyncClient, ConflictError, PermissionDeniedError
from santi_client.batching import IngestBatcher
from santi_estate.errors import LimitExceededError, UnavailableError

SOUL = "soul_default"
pytestmark = pytest.mark.parametrize("backend", ["trio", "asyncio"])


def test_concurrent_calls_share_requests_and_keep_order(shared, backend):
    zone = f"z{uuid4().hex}"
    token, label = shared.register_zone(zone), f"{zone}:a"
    called_texts, receipts, requests = [], {}, []

    async def ingest_text(client, text):
        called_texts.append(text)
        receipts[text] = await client.ingest(soul=SOUL, label=label, text=text, request=text)

    async def ingest_outside_zone(client):
        with pytest.raises(PermissionDeniedError):
            await client.ingest(soul=SOUL, label="other:a", text="hello")

    async def record_request(request):
        requests.append(request)

    async def run_calls():
        async with AsyncClient(shared.url, api_key=token) as client:
            client._http.event_hooks["request"].append(record_request)
            async with anyio.create_task_group() as group:
                group.start_soon(ingest_outside_zone, client)
                for index in range(50):
                    group.start_soon(ingest_text, client, f"m{index}")
            assert len(requests) == 1
            repeated = await client.ingest(soul=SOUL, label=label, text="m7", request="m7")
            assert repeated.inbox_id == receipts["m7"].inbox_id
            with pytest.raises(ConflictError):
                await client.ingest(soul=SOUL, label=label, text="changed", request="m7")
            return await client.wait_for_receipt(receipts[called_texts[-1]].inbox_id)

    strand = anyio.run(run_calls, backend=backend).strand
    assert [text for text in shared.list_message_texts(strand) if text != "ok"] == called_texts


def build_acceptance(text):
    return {"inbox_id": text, "inbox": text, "strand": "s", "state": "accepted"}


def decode_texts(items):
    return [msgspec.json.decode(item)["text"] for item in items]


def test_another_call_sends_after_the_sender_is_cancelled(backend):
    async def run_calls():
        batches, sender_scope = [], anyio.CancelScope()
        is_posted = anyio.Event()

        async def post_items(items):
            batches.append(decode_texts(items))
            if len(batches) == 1:
                is_posted.set()
                await anyio.sleep_forever()
            return [build_acceptance(text) for text in batches[-1]]

        async def submit_first_item():
            with sender_scope:
                await batcher.submit_item({"label": "a", "text": "first"})

        batcher = IngestBatcher(post_items, 60)
        async with anyio.create_task_group() as group:
            group.start_soon(submit_first_item)
            await is_posted.wait()
            group.start_soon(batcher.submit_item, {"label": "a", "text": "second"})
            await anyio.wait_all_tasks_blocked()
            sender_scope.cancel()
        assert batches == [["first"], ["second"]]

    anyio.run(run_calls, backend=backend)


@pytest.mark.parametrize("error_class", [LimitExceededError, UnavailableError])
def test_full_inbox_or_disk_delays_only_its_own_label(backend, error_class):
    fault = msgspec.to_builtins(error_class("It is full.").to_fault("ingest"))

    async def run_calls():
        stored_texts, is_rejected = [], anyio.Event()

        async def post_items(items):
            is_full, rows = "b1" not in stored_texts, []
            for text in decode_texts(items):
                if is_full and text.startswith("a"):
                    is_rejected.set()
                    rows.append({"error": fault, "status": error_class.status})
                else:
                    stored_texts.append(text)
                    rows.append(build_acceptance(text))
            return rows

        batcher = IngestBatcher(post_items, 60)
        async with anyio.create_task_group() as group:
            group.start_soon(batcher.submit_item, {"label": "a", "text": "a1"})
            await is_rejected.wait()
            await batcher.submit_item({"label": "b", "text": "b1"})
            await batcher.submit_item({"label": "a", "text": "a2"})
        assert stored_texts == ["b1", "a1", "a2"]

    anyio.run(run_calls, backend=backend)
