"""The API's operations, written once for `Client` and `AsyncClient`."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Literal

import msgspec

from santi_client import models
from santi_client.errors import ClientError, TurnError
from santi_client.session import Event, Query, Session, build_path, decode_response

type Part = models.TextPart | models.ImagePart | models.FilePart | Mapping[str, str]
type Content = str | Sequence[Part]
type JsonSchema = Mapping[str, Any]

_SETTLED_STATES = ("completed", "turn_failed", "stopped", "withdrawn")
_LONG_POLL_SECONDS = 50  # Below the 60 s read timeout that reverse proxies default to.
_SOUL_HEADER = "x-santi-soul-id"


class Api(Session):
    async def create_strand(self, soul: str | None = None) -> models.Strand:
        created = await self._call(models.OneStrand, "POST", "/strands", {"soul": soul})
        return created.strand

    async def list_strands(
        self, *, soul: str | None = None, label: str | None = None
    ) -> AsyncGenerator[models.Strand]:
        """`label` selects the strands whose label starts with it."""
        async for row in self.paginate("/strands", query={"soul": soul, "label": label}):
            yield msgspec.convert(row, models.Strand)

    async def list_messages(self, strand: str) -> AsyncGenerator[models.Placed]:
        async for row in self.paginate(build_path("strands", strand, "messages")):
            yield msgspec.convert(row, models.Placed)

    async def send(
        self,
        strand: str,
        content: Content,
        *,
        request: str | None = None,
        wait_seconds: float = 0,
        interrupt: bool = False,
        response_schema: JsonSchema | None = None,
    ) -> models.Sent:
        """Return once the message is on disk. The idempotency key `request` defaults to random."""
        body = _omit_none(
            content=[models.TextPart(text=content)] if isinstance(content, str) else content,
            request=request or _create_idempotency_key(),
            wait_seconds=wait_seconds,
            interrupt=interrupt,
            response_schema=response_schema,
        )
        return await self._call(models.Sent, "POST", build_path("strands", strand, "send"), body)

    async def ask(
        self,
        strand: str,
        content: Content,
        *,
        request: str | None = None,
        response_schema: JsonSchema | None = None,
    ) -> models.ReceiptStatus:
        """Send a message, and return its completed receipt with the `reply`, or raise TurnError."""
        sent = await self.send(strand, content, request=request, response_schema=response_schema)
        return await self._require_completed(await self.wait_for_receipt(sent.receipt.inbox_id))

    async def stream(
        self,
        strand: str,
        content: Content,
        *,
        request: str | None = None,
        response_schema: JsonSchema | None = None,
    ) -> AsyncGenerator[Event]:
        """Send a message, and yield the strand's events until its receipt settles.

        Raises TurnError unless the receipt completes. Closing this does not stop the turn.
        """
        async with aclosing(self.stream_events(strand)) as events:
            opening = await anext(events)  # Subscribe before the send, so that no event is missed.
            sent = await self.send(
                strand, content, request=request, response_schema=response_schema
            )
            inbox_id = sent.receipt.inbox_id
            # A repeated `request` may have settled before the subscription, and has no events.
            is_settled = False
            if request and sent.receipt.state in _SETTLED_STATES:
                receipt = await self.get_receipt(inbox_id)
                is_settled = receipt.updated <= opening.created
            while not is_settled:
                event = await anext(events)
                yield event
                if event.type == "receipt":
                    is_settled = event.payload["receipt"]["inbox_id"] == inbox_id
                elif event.type == "resync":
                    is_settled = (await self.get_receipt(inbox_id)).state in _SETTLED_STATES
        await self._require_completed(await self.get_receipt(inbox_id))

    async def stop_strand(
        self, strand: str, *, cancel_jobs: bool = False, idempotent: bool = False
    ) -> models.Stopped:
        """Stop the running turn, and those of the strand's descendants.

        With `idempotent`, a retry follows a lost response too, and may stop a later turn.
        """
        path, query = build_path("strands", strand, "stop"), {"jobs": cancel_jobs or None}
        return await self._call(models.Stopped, "POST", path, query=query, idempotent=idempotent)

    async def stop_turn(self, turn: str) -> models.Stopped:
        path = build_path("turns", turn, "stop")
        return await self._call(models.Stopped, "POST", path, idempotent=True)

    async def get_receipt(self, inbox_id: str, *, wait_seconds: float = 0) -> models.ReceiptStatus:
        path, query = build_path("receipts", inbox_id), {"wait_seconds": wait_seconds}
        return await self._call(models.ReceiptStatus, "GET", path, query=query)

    async def wait_for_receipt(self, inbox_id: str) -> models.ReceiptStatus:
        """Return the receipt once it has settled, in whichever state."""
        while True:
            receipt = await self.get_receipt(inbox_id, wait_seconds=_LONG_POLL_SECONDS)
            if receipt.state in _SETTLED_STATES:
                return receipt

    async def ingest(
        self,
        *,
        soul: str,
        label: str,
        text: str,
        request: str | None = None,
        source: str | None = None,
        content: Sequence[Part] | None = None,
        response_schema: JsonSchema | None = None,
    ) -> models.Acceptance:
        """Send `text` to the zone's strand `label`, and return its receipt once it is on disk."""
        item = _omit_none(
            soul=soul,
            label=label,
            text=text,
            request=request or _create_idempotency_key(),
            source=source,
            content=content,
            response_schema=response_schema,
        )
        return await self._submit_item(item)

    async def follow_turn_events(
        self, cursor: int = 0, *, include_failed: bool = False
    ) -> AsyncGenerator[models.TurnEvents]:
        """Yield pages of the zone's completed turns after `cursor`, indefinitely.

        Store a page's `cursor` after handling its `events`, which may be empty.
        """
        while True:
            query = {
                "since": cursor,
                "include_failed": include_failed,
                "wait_seconds": _LONG_POLL_SECONDS,
            }
            page = await self._call(models.TurnEvents, "GET", "/turn-events", query=query)
            if page.events or page.cursor != cursor:
                cursor = page.cursor
                yield page

    async def create_job(
        self, job: models.JobRequest, *, capability: str | None = None
    ) -> models.Job:
        """Start a job. `capability` defaults to the shell call's SANTI_JOB_CREATE_CAPABILITY."""
        capability = capability or os.environ.get("SANTI_JOB_CREATE_CAPABILITY", "")
        headers = {"x-santi-job-capability": capability}
        return (await self._call(models.Created, "POST", "/jobs", job, headers=headers)).job

    async def list_jobs(self, soul: str | None = None) -> AsyncGenerator[models.Job]:
        """Yield the jobs of `soul`, or of every soul, newest first."""
        headers = {_SOUL_HEADER: soul} if soul else None
        async for row in self.paginate("/jobs", query={"all": not soul}, headers=headers):
            yield msgspec.convert(row, models.Job)

    async def get_job(self, soul: str, job: str, *, wait_seconds: float = 0) -> models.Job:
        """With `wait_seconds`, return when the job ends or the timeout expires."""
        path, query = build_path("jobs", job), {"wait_seconds": wait_seconds}
        return await self._call(models.Job, "GET", path, query=query, headers={_SOUL_HEADER: soul})

    async def get_job_logs(
        self,
        soul: str,
        job: str,
        *,
        stream: Literal["stdout", "stderr"] = "stdout",
        cursor: str = "0",
    ) -> models.LogPage:
        """Return one page of output. Its `next` is the `cursor` of the following page."""
        path, query = build_path("jobs", job, "logs"), {"stream": stream, "cursor": cursor}
        headers = {_SOUL_HEADER: soul}
        return await self._call(models.LogPage, "GET", path, query=query, headers=headers)

    async def cancel_job(self, soul: str, job: str) -> models.Job:
        path, headers = build_path("jobs", job, "cancel"), {_SOUL_HEADER: soul}
        return await self._call(models.Job, "POST", path, headers=headers, idempotent=True)

    async def acknowledge_job(self, soul: str, job: str) -> models.Job:
        path, headers = build_path("jobs", job, "ack"), {_SOUL_HEADER: soul}
        return await self._call(models.Job, "POST", path, headers=headers, idempotent=True)

    async def put_object(self, soul: str, strand: str, key: str, data: bytes) -> models.ObjectInfo:
        return await self._call(
            models.ObjectInfo, "PUT", _build_object_path(soul, strand, key), data
        )

    async def get_object(self, soul: str, strand: str, key: str) -> bytes:
        return (await self._fetch("GET", _build_object_path(soul, strand, key))).content

    async def delete_object(self, soul: str, strand: str, key: str) -> None:
        await self._fetch("DELETE", _build_object_path(soul, strand, key))

    async def list_objects(
        self, soul: str, strand: str, *, prefix: str = ""
    ) -> AsyncGenerator[models.ObjectInfo]:
        path = build_path("bucket", soul, strand)
        async for row in self.paginate(path, query={"prefix": prefix or None}):
            yield msgspec.convert(row, models.ObjectInfo)

    async def _submit_item(self, item: dict[str, Any]) -> models.Acceptance:
        return await self._call(models.Acceptance, "POST", "/ingest", item)

    async def _require_completed(self, receipt: models.ReceiptStatus) -> models.ReceiptStatus:
        if receipt.state == "completed":
            return receipt
        reason = None
        if turn := receipt.transitions[-1].turn:
            with suppress(ClientError):  # A zone's token cannot read turns.
                reason = (await self._call(models.Turn, "GET", build_path("turns", turn))).error
        raise TurnError(receipt, reason)

    async def _call[T](
        self,
        result_type: type[T],
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool | None = None,
    ) -> T:
        response = await self._fetch(method, path, body, query, headers, idempotent=idempotent)
        result: T = decode_response(response, result_type)
        return result


def _create_idempotency_key() -> str:
    return os.urandom(16).hex()


def _omit_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _build_object_path(soul: str, strand: str, key: str) -> str:
    return build_path("bucket", soul, strand, *key.split("/"))
