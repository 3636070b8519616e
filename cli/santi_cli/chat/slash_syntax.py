"""The chat's slash commands: their names, their syntax and their completion."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyPressEvent

from santi_contract.http_client import InvalidInputError

# One line whose first word has no other slash and no dot, so a path or pasted code is a message.
_COMMAND_PATTERN = re.compile(r"/([\w?-]*)(?:[ \t]++(.*))?")


class CommandSpec(NamedTuple):
    summary: str
    parameter: str = ""  # In brackets if it is optional.


COMMANDS = {
    "help": CommandSpec("List commands and keys"),
    "new": CommandSpec("Start a new strand"),
    "model": CommandSpec("List or change models", "[PROFILE]"),
    "cost": CommandSpec("Show tokens and cost"),
    "compact": CommandSpec("Summarise the context", "[FOCUS]"),
    "fork": CommandSpec("Continue in a copy"),
    "jobs": CommandSpec("List background jobs"),
    "agents": CommandSpec("List sub-agents"),
    "attach": CommandSpec("Attach an image or file", "PATH"),
}
_KEYS = {
    "Enter": "Send, or steer the turn",
    "Alt-Enter": "Add a line",
    "Tab": "Complete a command",
    "Ctrl-O": "Show folded output",
    "Ctrl-C": "Stop, or clear the input",
    "Ctrl-D": "Exit",
}
_ESCAPE_HINT = "To send a message that starts with /, put a space before it."


def parse_command(text: str) -> tuple[str, str] | None:
    """Return the name and argument, or None for a message. Raise for an invalid command."""
    if not (match := _COMMAND_PATTERN.fullmatch(text.rstrip())):
        return None
    name, argument = match[1], match[2] or ""
    if name not in COMMANDS:
        raise InvalidInputError(f"Unknown command /{name}: see /help. {_ESCAPE_HINT}")
    parameter = COMMANDS[name].parameter
    if argument and not parameter:
        raise InvalidInputError(f"/{name} takes no argument. {_ESCAPE_HINT}")
    if parameter and not argument and not parameter.startswith("["):
        raise InvalidInputError(f"Usage: /{name} {parameter}")
    return name, argument


def format_help() -> str:
    commands = {f"/{name} {spec.parameter}": spec.summary for name, spec in COMMANDS.items()}
    lines = [f"{usage:<16} {summary}" for usage, summary in commands.items()]
    lines += ["", *(f"{key:<10} {summary}" for key, summary in _KEYS.items())]
    return "\n".join([*lines, "", _ESCAPE_HINT])


def complete_command(event: KeyPressEvent) -> None:
    """Apply a sole completion at once. The menu opens asynchronously, later than a fast Tab."""
    buffer = event.current_buffer
    match list(buffer.completer.get_completions(buffer.document, CompleteEvent())):
        case [completion]:
            buffer.apply_completion(completion)
        case _:
            buffer.start_completion()


class CommandCompleter(Completer):
    def __init__(self, get_profile_names: Callable[[], Iterable[str]]) -> None:
        self._get_profile_names = get_profile_names

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        if not (match := _COMMAND_PATTERN.fullmatch(document.text)) or document.text_after_cursor:
            return ()
        name, argument = match.groups()
        if argument is None:
            return [
                Completion(f"/{each}", -len(document.text), display_meta=spec.summary)
                for each, spec in COMMANDS.items()
                if each.startswith(name)
            ]
        if name == "model":
            names = self._get_profile_names()
            return [Completion(each, -len(argument)) for each in names if each.startswith(argument)]
        if name == "attach":
            paths = PathCompleter(expanduser=True)
            return paths.get_completions(Document(argument), complete_event)
        return ()
