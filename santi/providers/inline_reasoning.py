"""Separates reasoning from reply text, for servers that stream both in the text field."""

import re

_TAGS = {
    **{
        f"<{name}>": f"</{name}>"
        for name in ("think", "thinking", "thought", "seed:think", "mm:think")
    },
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_MENTIONS = tuple(f"{tag} " for tag in _TAGS)
_UNOPENED_TAG = "</think>"
# Reasoning ends with a line, a sentence or a word. After a colon or markup, the tag is quoted.
_REASONING_END = re.compile(r"(?:[^:：\s]\s*\n|[\w.!?。！？…])\Z")
_CODE_DELIMITER = re.compile(r"`+|~{3,}")
_MAX_SLICE_CHARACTERS = 4096  # Each tag copies the rest of its slice.


class InlineReasoningParser:
    """Only tags before the first reply text delimit reasoning. Later ones are ordinary text."""

    def __init__(self) -> None:
        self.found_tag = False
        self.deltas: list[str] = []
        self._in_reply = False
        self._closing_tag = ""
        self._whitespace: list[str] = []
        self._buffer = ""  # What may be the start of a tag.

    def feed(self, delta: str) -> tuple[str, str]:
        """Return the reasoning and the reply text that `delta` completes."""
        if not self._in_reply and len(delta) > _MAX_SLICE_CHARACTERS:
            starts = range(0, len(delta), _MAX_SLICE_CHARACTERS)
            results = [self.feed(delta[start : start + _MAX_SLICE_CHARACTERS]) for start in starts]
            return "".join(each[0] for each in results), "".join(each[1] for each in results)
        self.deltas.append(delta)
        if self._in_reply:
            return "", delta
        reasoning, remainder, self._buffer = "", self._buffer + delta, ""
        while remainder:
            if self._closing_tag:
                content, remainder = self._read_reasoning(remainder)
                reasoning += content
                continue
            stripped = remainder.lstrip()
            self._whitespace.append(remainder[: len(remainder) - len(stripped)])
            tags = (*_TAGS, _UNOPENED_TAG)
            if tag := next(filter(stripped.startswith, tags), None):
                self.found_tag, self._closing_tag = True, _TAGS.get(tag, "")
                self._whitespace.clear()
                remainder = stripped.removeprefix(tag)
                continue
            self._buffer = stripped
            if not any(tag.startswith(stripped) for tag in tags):
                self._in_reply = True
                return reasoning, self.flush()[1]
            break
        return reasoning, ""

    def flush(self) -> tuple[str, str]:
        """Return the buffered reasoning and reply text."""
        buffer, whitespace = self._buffer, "".join(self._whitespace)
        self._buffer, self._whitespace = "", []
        if self._closing_tag:
            return buffer, ""
        if self.found_tag:  # Blank lines after a tag are framing, but indentation is text.
            whitespace = whitespace.rpartition("\n")[2] if buffer and "\n" in whitespace else ""
        return "", whitespace + buffer

    def is_tag_mentioned(self) -> bool:
        """Whether the text is a sentence that starts with a tag, which it never closes."""
        return bool(self._closing_tag) and "".join(self.deltas).lstrip().startswith(_MENTIONS)

    def _read_reasoning(self, text: str) -> tuple[str, str]:
        """Return the reasoning in `text`, and what follows its closing tag."""
        reasoning, tag, remainder = text.partition(self._closing_tag)
        if tag:
            self._closing_tag = ""
            return reasoning, remainder
        for index in range(max(len(text) - len(self._closing_tag), 0), len(text)):
            if self._closing_tag.startswith(text[index:]):
                self._buffer = text[index:]
                return text[:index], ""
        return text, ""


def split_unopened_reasoning(text: str) -> tuple[str, str] | None:
    """Split a complete reply whose `<think>` was in the prompt template, if `text` is one."""
    reasoning, tag, reply = text.partition(_UNOPENED_TAG)
    if not tag or "<think>" in reasoning or _has_unclosed_code(reasoning):
        return None
    return (reasoning, reply.lstrip("\r\n")) if _REASONING_END.search(reasoning[-64:]) else None


def _has_unclosed_code(text: str) -> bool:
    """Whether `text` leaves a Markdown code span or fence open."""
    open_delimiter = ""
    for delimiter in _CODE_DELIMITER.findall(text):
        if not open_delimiter:
            open_delimiter = delimiter
        elif delimiter.startswith(open_delimiter):
            open_delimiter = ""
    return bool(open_delimiter)
