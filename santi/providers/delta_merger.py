"""Joins the deltas of one read, so that a busy server publishes fewer and longer ones."""

from santi.providers.protocol import Emit, Event, Text, Thinking


class DeltaMerger:
    """Forwards events to `emit` in order. While `is_enabled`, adjacent deltas wait for `flush`."""

    def __init__(self, emit: Emit) -> None:
        self.is_enabled = False
        self._emit = emit
        self._delta_type: type[Text | Thinking] = Text
        self._deltas: list[str] = []

    def add_event(self, event: Event) -> None:
        if self.is_enabled and isinstance(event, (Text, Thinking)):
            if type(event) is not self._delta_type:
                self.flush()
                self._delta_type = type(event)
            self._deltas.append(event.delta)
            return
        if self._deltas:
            self.flush()
        self._emit(event)

    def flush(self) -> None:
        deltas, self._deltas = self._deltas, []
        if deltas:
            self._emit(self._delta_type("".join(deltas)))
