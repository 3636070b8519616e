"""One session: a strand, the prompts sent to it, and the tasks that follow it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from acp import RequestError, schema

from santi_cli.acp.approvals import ApprovalRelay
from santi_cli.acp.connections import Editor, Server
from santi_cli.acp.content import Part
from santi_cli.acp.follower import Follower
from santi_cli.acp.transcript import Transcript, format_failure
from santi_client import ClientError, ConflictError
from santi_client.models import ReceiptStatus, TextPart
from santi_client.session import build_path

INTERNAL_ERROR = -32603

_CANCEL_TIMEOUT_SECONDS = 10
_ROUND_LIMIT_CODE = "runtime.turn.limit_reached"
_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Prompt:
    parts: Sequence[Part]
    timeout: asyncio.Timeout  # It has a deadline once the prompt is cancelled.
    inbox_id: str | None = None
    is_on_timeline: bool = False

    @property
    def is_cancelled(self) -> bool:
        return self.timeout.when() is not None


class Session:
    def __init__(self, server: Server, editor: Editor, strand_id: str) -> None:
        self._server = server
        self._editor = editor
        self._strand_id = strand_id
        self._prompts: list[_Prompt] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._warnings: Sequence[str] = ()
        self._command_lock = asyncio.Lock()  # FIFO: a stop affects exactly the earlier sends.
        self._follower = self._create_follower(None)

    async def attach(self, directory: str | None, warnings: Sequence[str]) -> None:
        """Replay the history, and follow the strand from then on.

        `warnings` wait for the next prompt, because an editor drops the updates of a session whose
        id it has not received.
        """
        await self.detach()
        for prompt in self._prompts:  # The editor has cleared its view, so replay these too.
            prompt.is_on_timeline = True
        self._warnings = warnings
        self._follower = self._create_follower(directory)
        await self._start_tasks()

    async def detach(self) -> None:
        """Stop following the strand. Its turn continues."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def run_prompt(self, parts: Sequence[Part]) -> schema.StopReason:
        """Return once the prompt's receipt has settled and the editor has all of its updates."""
        prompt = _Prompt(parts, asyncio.timeout(None))
        self._prompts.append(prompt)
        try:
            async with prompt.timeout:
                inbox_id = await self._send_prompt(prompt)
                receipt = await self._server.following.wait_for_receipt(inbox_id)
                await self._follower.fetch_new_entries()
                stop_reason = await self._get_stop_reason(receipt)
        except TimeoutError:
            await self._editor.send_warning("The server has not confirmed the stop yet.")
        except ClientError, RequestError:
            if not prompt.is_cancelled:
                raise
        finally:
            self._prompts.remove(prompt)
        return "cancelled" if prompt.is_cancelled else stop_reason

    async def cancel(self) -> None:
        """Withdraw the prompts that no turn has taken, and stop the strand and its descendants."""
        prompts, client = list(self._prompts), self._server.following
        for prompt in prompts:
            if not prompt.is_cancelled:
                prompt.timeout.reschedule(
                    asyncio.get_running_loop().time() + _CANCEL_TIMEOUT_SECONDS
                )
        async with self._command_lock:
            for inbox_id in filter(None, (each.inbox_id for each in prompts)):
                with suppress(ConflictError):  # A turn has taken it.
                    path = build_path("receipts", inbox_id, "withdraw")
                    await client.request("POST", path, idempotent=True)
            await client.stop_strand(self._strand_id, idempotent=True)

    def claim_message(self, text: str) -> bool:
        """Match by text, because the message's event may precede the response to its send."""
        for prompt in self._prompts:
            texts = (part.text for part in prompt.parts if isinstance(part, TextPart))
            if not prompt.is_on_timeline and all(each in text for each in texts):
                prompt.is_on_timeline = True
                return True
        return False

    def has_claimed_message(self) -> bool:
        return any(prompt.is_on_timeline for prompt in self._prompts)

    async def _send_prompt(self, prompt: _Prompt) -> str:
        async with self._command_lock:
            warnings, self._warnings = self._warnings, ()
            for warning in warnings:
                await self._editor.send_warning(warning)
            sent = await self._server.sending.send(self._strand_id, prompt.parts)
            prompt.inbox_id = sent.receipt.inbox_id
            if any(task.done() for task in self._tasks):
                await self.detach()
                await self._start_tasks()
        if sent.receipt.warning:
            await self._editor.send_warning(sent.receipt.warning.message)
        elif sent.strand.paused and not sent.turn:
            await self._editor.send_warning(
                f"The strand is paused. Run `santi strand resume {self._strand_id}`."
            )
        return prompt.inbox_id

    async def _get_stop_reason(self, receipt: ReceiptStatus) -> schema.StopReason:
        """Raise `RequestError` if the receipt's turn failed."""
        if receipt.state == "completed":
            return self._follower.transcript.stop_reason
        turn_id = receipt.transitions[-1].turn
        if receipt.state != "turn_failed" or turn_id is None:
            return "cancelled"
        turn = await self._server.following.request("GET", build_path("turns", turn_id))
        if turn["error_code"] == _ROUND_LIMIT_CODE:
            await self._editor.send_warning(turn["error"])
            return "max_turn_requests"
        data = {"code": turn["error_code"], "turn": turn_id, "receipt": receipt.inbox_id}
        message = f"{format_failure(turn['error'])} (`santi errors` shows the remedy.)"
        raise RequestError(INTERNAL_ERROR, message, data)

    async def _start_tasks(self) -> None:
        """Return once the editor has the strand's current state, or following it has failed."""
        is_ready = asyncio.Event()
        self._tasks = [
            asyncio.create_task(self._run_task(function, is_ready))
            for function in (self._follow_events, self._relay_approvals)
        ]
        self._tasks[0].add_done_callback(lambda _: is_ready.set())
        await is_ready.wait()

    async def _run_task(
        self, function: Callable[[asyncio.Event], Awaitable[None]], is_ready: asyncio.Event
    ) -> None:
        with suppress(ConnectionError):  # The editor has exited.
            try:
                await function(is_ready)
            except Exception as error:  # Otherwise the session would stall without a message.
                if not isinstance(error, ClientError | ConnectionError):
                    _logger.exception("Following %s failed.", self._strand_id)
                await self._editor.send_warning(f"Updates stopped until the next prompt. {error}")

    async def _relay_approvals(self, is_ready: asyncio.Event) -> None:
        await is_ready.wait()
        relay = ApprovalRelay(self._server.following, self._editor, self._strand_id, self._follower)
        await relay.relay_approvals()

    async def _follow_events(self, is_ready: asyncio.Event) -> None:
        async with aclosing(self._server.following.stream_events(self._strand_id)) as events:
            async for event in events:
                await self._follower.handle_event(event.payload)
                is_ready.set()

    def _create_follower(self, directory: str | None) -> Follower:
        transcript = Transcript(directory, self)
        return Follower(self._server.following, self._editor, self._strand_id, transcript)
