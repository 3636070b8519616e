"""Follows the effects of a strand and its descendants that need an operator's answer."""

import threading
from collections.abc import Callable
from functools import partial

from santi_cli.chat.questions import Question
from santi_cli.children import fetch_descendants, get_strand_name
from santi_cli.entry_format import Json
from santi_cli.events import stream_events
from santi_cli.polling import retry_transient_errors
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, HttpStatusError, build_path

_MAX_EFFECTS = 10_000
_MAX_DESCENDANTS = 10_000


class QuestionFeed:
    """Reads the overview stream, since a strand's own stream omits its descendants' effects."""

    def __init__(self, client: Client, strand_id: str) -> None:
        self._client = client
        self._strand_id = strand_id
        self._agent_names: dict[str, str | None] = {strand_id: None}
        self._unrelated_ids: set[str] = set()
        self._questions: dict[str, Question] = {}  # By effect id, oldest first.

    def follow_effects(
        self, publish: Callable[[list[Question]], None], closed: threading.Event
    ) -> None:
        """Run in a thread of its own, until `closed` is set."""
        for event in stream_events(self._client, "/events", closed):
            effect = event.payload.get("effect")
            if event.name == "open" and not event.payload["resumed"]:
                retry_transient_errors(self._reload_questions)
            elif effect and (_needs_answer(effect) or effect["id"] in self._questions):
                retry_transient_errors(partial(self._update_question, effect))
            else:
                continue
            publish(list(self._questions.values()))

    def _reload_questions(self) -> None:
        statuses = [
            status
            for state in ("prepared", "unknown")
            for status in self._client.fetch_items("/effects", _MAX_EFFECTS, state=state)[0][::-1]
            if _needs_answer(status["effect"])
        ]
        self._classify_strands({status["effect"]["strand"] for status in statuses})
        self._questions.clear()
        for status in statuses:
            self._add_question(status["effect"], status)

    def _update_question(self, effect: Json) -> None:
        if not _needs_answer(effect):
            del self._questions[effect["id"]]
            return
        self._classify_strands({effect["strand"]})
        if effect["strand"] in self._agent_names:
            try:
                status = self._client.get(build_path("effects", effect["id"]))
            except HttpStatusError as error:
                if error.status != 404:  # 404: its strand has been removed since the event.
                    raise
            else:
                self._add_question(effect, status)

    def _add_question(self, effect: Json, status: Json) -> None:
        if effect["strand"] in self._agent_names:
            is_approval, name = effect["state"] == "prepared", self._agent_names[effect["strand"]]
            self._questions[effect["id"]] = Question(
                effect["id"], status["call"], is_approval, name, status["unconfined"]
            )

    def _classify_strands(self, strand_ids: set[str]) -> None:
        """Add each of `strand_ids` to `_agent_names` or to `_unrelated_ids`."""
        if new_ids := strand_ids - self._agent_names.keys() - self._unrelated_ids:
            root = {"id": self._strand_id}
            for strand in fetch_descendants(self._client, root, _MAX_DESCENDANTS)[0]:
                name = get_strand_name(strand) or strand["id"]
                self._agent_names[strand["id"]] = escape_single_line(name)
            self._unrelated_ids |= new_ids - self._agent_names.keys()


def _needs_answer(effect: Json) -> bool:
    is_pending = effect["state"] == "prepared" and effect["approval"] == "pending"
    return bool(is_pending or effect["state"] == "unknown")
