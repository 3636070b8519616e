"""Approvals and `unknown` effects, as questions that one key answers.

The same keys also type the draft, so a key is an answer only in isolation: the keyboard is idle
before it, counted from when the question appeared, and idle after it. Until then it is a character
of the draft, so a key that turns out to begin a word is not lost.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from santi_cli.entry_format import Json

_IDLE_BEFORE_SECONDS = 0.7
_IDLE_AFTER_SECONDS = 0.5
_EVIDENCE = "Stated by the operator in santi chat."


class Answer(NamedTuple):
    label: str
    confirmation: str
    action: str | None = None  # The last segment of the effect's route. None sends no request.
    body: Json | None = None


_APPROVAL_ANSWERS = {
    "y": Answer("approve", "Approved", "approve", {}),
    "n": Answer("deny", "Denied", "deny", {}),
}
_RESOLUTION_ANSWERS = {
    "y": Answer(
        "applied", "Resolved as applied", "resolve", {"outcome": "applied", "evidence": _EVIDENCE}
    ),
    "n": Answer(
        "not applied",
        "Resolved as not applied",
        "resolve",
        {"outcome": "not_applied", "evidence": _EVIDENCE},
    ),
    "s": Answer("skip", "Left unknown"),
}


class Question(NamedTuple):
    effect_id: str
    call: Json
    is_approval: bool
    agent_name: str | None  # None for a call of the chat's own strand.
    is_unconfined: bool = False

    @property
    def answers(self) -> dict[str, Answer]:
        return _APPROVAL_ANSWERS if self.is_approval else _RESOLUTION_ANSWERS

    def format_heading(self) -> str:
        if not self.is_approval:
            heading = "This call was interrupted. Did it take effect?"
        elif self.is_unconfined:
            heading = "Run this call OUTSIDE THE SANDBOX?"
        else:
            heading = "Run this call?"
        return f"Sub-agent {self.agent_name}: {heading}" if self.agent_name else heading


class _Candidate(NamedTuple):
    question: Question
    answer: Answer
    draft: Document  # As it was before the key.


class QuestionPrompt:
    """Asks one question at a time, approvals first. Use it only from the event loop's thread."""

    def __init__(self, draft: Buffer, submit_answer: Callable[[Question, Answer], None]) -> None:
        self.current: Question | None = None
        self._draft = draft
        self._submit_answer = submit_answer
        self._questions: list[Question] = []
        self._answered: set[tuple[str, bool]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = False
        self._has_focus = False  # Set by Tab. With an empty draft, it is not needed.
        self._candidate: _Candidate | None = None
        self._is_own_key = False  # Whether one of these bindings handled the last key.

    def add_key_bindings(self, keys: KeyBindings) -> None:
        """Call this last, since the last matching binding takes precedence."""
        for key in _APPROVAL_ANSWERS | _RESOLUTION_ANSWERS:
            keys.add(key, filter=Condition(self._is_armed))(self._handle_answer_key)
        can_focus = Condition(lambda: bool(self.current) and not self._draft.text.startswith("/"))
        keys.add("tab", filter=can_focus & ~has_completions)(self._handle_tab)
        has_candidate = Condition(lambda: self._candidate is not None)
        keys.add("enter", filter=has_candidate)(lambda _: self._confirm_candidate())

    def set_questions(self, questions: list[Question]) -> None:
        self._questions = sorted(questions, key=lambda question: not question.is_approval)
        self._select_question()

    def reopen_question(self, question: Question) -> None:
        self._answered.discard((question.effect_id, question.is_approval))
        self._select_question()

    def format_keys(self) -> str:
        assert self.current
        if self._is_armed() or self._candidate:
            text = "  ".join(f"[{key}] {each.label}" for key, each in self.current.answers.items())
        elif self._draft.text and not self._has_focus:
            text = "Tab to answer; the draft is kept"
        else:
            text = "…"
        other_count = len(self._list_unanswered()) - 1
        return f"{text}  (+{other_count} more)" if other_count else text

    def record_key_press(self, _sender: object) -> None:
        """Call this after every key press."""
        if not self._is_own_key:
            self._candidate, self._has_focus = None, False
        self._is_own_key = False
        self._restart_timer()

    def _list_unanswered(self) -> list[Question]:
        return [
            question
            for question in self._questions
            if (question.effect_id, question.is_approval) not in self._answered
        ]

    def _select_question(self) -> None:
        question = next(iter(self._list_unanswered()), None)
        if question != self.current:
            self.current, self._has_focus = question, False
            if not self._candidate:  # Otherwise its timer runs, and it answers its own question.
                self._restart_timer()

    def _is_armed(self) -> bool:
        return bool(self.current) and self._is_idle and (self._has_focus or not self._draft.text)

    def _restart_timer(self) -> None:
        self._is_idle = False
        if self._timer:
            self._timer.cancel()
        if self._candidate or self.current:
            seconds = _IDLE_AFTER_SECONDS if self._candidate else _IDLE_BEFORE_SECONDS
            self._timer = asyncio.get_running_loop().call_later(seconds, self._handle_timeout)

    def _handle_timeout(self) -> None:
        if self._candidate:
            self._confirm_candidate()
        else:
            self._is_idle = True
        get_app().invalidate()

    def _handle_tab(self, event: KeyPressEvent) -> None:
        self._candidate, self._has_focus, self._is_own_key = None, True, True

    def _handle_answer_key(self, event: KeyPressEvent) -> None:
        assert self.current
        answer = self.current.answers.get(event.data)
        # Keys that arrive in one read are a paste in a terminal without bracketed paste.
        if answer and not event.key_processor.input_queue:
            self._candidate = _Candidate(self.current, answer, self._draft.document)
            self._is_own_key = True
        self._draft.insert_text(event.data)

    def _confirm_candidate(self) -> None:
        assert self._candidate
        (question, answer, self._draft.document), self._candidate = self._candidate, None
        self._answered.add((question.effect_id, question.is_approval))
        self._submit_answer(question, answer)
        self._select_question()
        self._restart_timer()
