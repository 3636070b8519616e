from santi.providers.delta_merger import DeltaMerger
from santi.providers.protocol import Reset, Text, Thinking

EVENTS = [Thinking("a"), Thinking("b"), Text("c"), Text("d"), Reset(), Text("e"), Text("f")]


def merge_events(*, is_enabled):
    emitted = []
    merger = DeltaMerger(emitted.append)
    merger.is_enabled = is_enabled
    for event in EVENTS:
        merger.add_event(event)
    merger.flush()
    return emitted


def test_only_adjacent_deltas_of_one_type_are_merged():
    assert merge_events(is_enabled=True) == [Thinking("ab"), Text("cd"), Reset(), Text("ef")]


def test_nothing_is_merged_by_default():
    assert merge_events(is_enabled=False) == EVENTS
