"""One turn, from its start to the commit that ends it."""

import logging

from santi.config.holder import SettingsHolder
from santi.context.cache import ContextCache
from santi.security.secrets import Secrets
from santi.tools import response_schemas
from santi.tools.toolbox import ToolRegistry
from santi.turns.model_caller import ModelCaller
from santi.turns.round_runner import RoundRunner
from santi.turns.turn_context import TurnContext
from santi_estate.ceremonies import rounds, turn_completion
from santi_estate.ceremonies.turn_completion import LIMIT_REACHED, RUNTIME_FAILED, TurnFailedError
from santi_estate.integrity.committer import Estate
from santi_estate.records import prompts, receipts, strands
from santi_estate.records.turns import Turn, TurnModel, TurnStoppedError
from santi_estate.storage.table import Txn

_log = logging.getLogger(__name__)


class TurnLoop:
    def __init__(
        self,
        settings: SettingsHolder,
        estate: Estate,
        model_caller: ModelCaller,
        tool_runner: RoundRunner,
        toolbox: ToolRegistry,
        contexts: ContextCache,
        secrets: Secrets,
    ) -> None:
        self._settings = settings
        self._estate = estate
        self._model_caller = model_caller
        self._tool_runner = tool_runner
        self._toolbox = toolbox
        self._contexts = contexts
        self._secrets = secrets

    async def run_turn(self, turn: TurnContext) -> None:
        """Cancelling `turn.stop_scope` ends the turn as stopped.

        Any other cancellation stores no ending, and the next boot recovers the turn.
        """
        turn.strand_context = self._contexts.pop(turn.record.strand)
        failure = None
        try:
            with turn.stop_scope:
                await self._run_rounds(turn)
                return
        except TurnStoppedError:
            pass
        except TurnFailedError as error:
            failure = error
        except Exception as error:
            _log.exception("the turn failed on an internal error", extra=turn.log_fields)
            message = f"Internal error: {error!r}. The server's log has the traceback."
            failure = TurnFailedError(RUNTIME_FAILED, message)
        finally:
            turn.slot.release()
            if turn.strand_context:
                self._contexts.put(turn.record.strand, turn.strand_context)
        await self._abandon_turn(turn, failure)

    async def _run_rounds(self, turn: TurnContext) -> None:
        for tools_ready in self._toolbox.list_startup_events(turn.soul_id):
            turn.slot.release()
            await tools_ready.wait()
        record, limits = turn.record, self._settings.current.turns
        last_digest, repeat_count = b"", 0
        while record.status == "running":
            if record.open_calls:
                digest = await self._tool_runner.run_open_calls(turn)
                repeat_count = repeat_count + 1 if digest == last_digest else 1
                last_digest = digest
            if repeat_count >= limits.max_repeats:
                message = f"The model made the same call {repeat_count} times with the same result."
                raise TurnFailedError(LIMIT_REACHED, f"{message} (turns.max_repeats)")
            if record.rounds >= limits.max_rounds:
                message = f"The turn took {record.rounds} rounds. (turns.max_rounds)"
                raise TurnFailedError(LIMIT_REACHED, message)
            reply = await self._model_caller.get_reply(turn)
            if record.output_receipt and not reply.call_requests:
                turn.slot.release()
                receipt = self._estate.read_record(receipts.RECEIPTS, record.output_receipt)
                assert receipt.response_schema is not None
                reply.output, reply.output_errors = await response_schemas.validate_answer(
                    receipt.response_schema, reply.text
                )
            record = await self._estate.commit_with_retry(_store_reply, turn, reply)
            turn.streaming_attempt = turn.unstored_prompt = None
            turn.pending_rounds.clear()

    async def _abandon_turn(self, turn: TurnContext, failure: TurnFailedError | None) -> None:
        """End the turn as failed, or as stopped if `failure` is None."""
        if failure:
            failure = TurnFailedError(
                failure.cause, self._secrets.mask(str(failure)), failure.remedy_step
            )
            _log.warning("the turn failed: %s", failure, extra=turn.log_fields)
        partial_text = turn.streaming_attempt.text if turn.streaming_attempt else ""
        model = turn.last_model
        last_model = TurnModel(model.name, model.profile.model) if model else None

        def store_ending(txn: Txn) -> None:
            _store_first_prompt(txn, turn)
            if turn.pending_rounds:
                rounds.record_usage(txn, turn.record.id, turn.pending_rounds)
            turn_completion.abort_turn(txn, turn.record.id, failure, partial_text, last_model)

        await self._estate.commit_with_retry(store_ending)


def _store_reply(txn: Txn, turn: TurnContext, reply: rounds.Reply) -> Turn:
    _store_first_prompt(txn, turn)
    return rounds.record_reply(txn, turn.record.id, reply)


def _store_first_prompt(txn: Txn, turn: TurnContext) -> None:
    if (update := turn.unstored_prompt) and strands.STRANDS.has(txn, turn.record.strand):
        prompts.save_snapshot(txn, turn.record.strand, update.snapshot, update.text)
