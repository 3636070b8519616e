"""The `offline` kind, which simulates a model so that the runtime can be tried without a key."""

import re
import secrets
from collections.abc import Iterator

import msgspec
import trio

from santi.config.settings import Profile
from santi.providers import codec
from santi.providers.protocol import (
    REQUESTS_REPEATED,
    SUMMARY_REQUESTED,
    Call,
    Emit,
    End,
    Item,
    ProviderError,
    Request,
    ResultItem,
    Text,
    Trouble,
    UserItem,
)
from santi_estate.values import TextPart

_NO_MODEL_REPLY = (
    "No model is configured, so this is santi's offline provider. To use one, set OPENAI_API_KEY "
    "or ANTHROPIC_API_KEY, or copy santi.example.toml to ~/.santi/santi.toml and fill in a "
    "profile, then restart the server. Until then, a message such as `$ uname -a` runs as a "
    "shell command."
)

_SUMMARISED_REPLY = "The history was summarised, so the commands in progress are not run again."

_TIME_LINE = re.compile(r"\ASent: \w+ [\d-]{10} [\d:]{5} [+-]\d+\n")

# An encoded item is one of these type bytes, followed by its text.
_USER, _ASSISTANT, _RESULT = b"U", b"A", b"R"


class _ShellResult(msgspec.Struct):
    exit_code: int | None
    stdout: str = ""
    stderr: str = ""


class OfflineClient:
    def __init__(self, name: str, profile: Profile) -> None:
        pass

    def encode(self, item: Item) -> bytes:
        if isinstance(item, UserItem):
            text = "\n".join(part.text for part in item.parts if isinstance(part, TextPart))
            return _USER + codec.repair_surrogates(_TIME_LINE.sub("", text)).encode()
        if isinstance(item, ResultItem):
            return _RESULT + codec.repair_surrogates(item.output).encode()
        return _ASSISTANT

    async def stream(self, request: Request, emit: Emit) -> None:
        await trio.lowlevel.checkpoint()
        if request.instructions.endswith(SUMMARY_REQUESTED):
            raise ProviderError(Trouble.REJECTED, "the offline provider cannot write a summary")
        new_items = list(_iterate_new_items(request))[::-1]
        results = [
            _format_result(item[1:]) or "(no output)"
            for item in new_items
            if item.startswith(_RESULT)
        ]
        # Text from anyone but the operator starts with a header, so it is never a command.
        commands = [item[3:].decode() for item in new_items if item.startswith(_USER + b"$ ")]
        if not any(tool.name == "shell" for tool in request.tools):
            commands = []
        if (
            new_items
            and new_items[0].startswith(_USER + b"[")
            and REQUESTS_REPEATED.encode() in new_items[0]
        ):
            results, commands = [_SUMMARISED_REPLY], []
        if results or not commands:
            emit(Text("\n\n".join(results) or _NO_MODEL_REPLY))
        for command in commands:
            arguments = codec.encode_json({"command": command}).decode()
            emit(Call(f"call_{secrets.token_hex(12)}", "shell", arguments))
        emit(End())

    async def aclose(self) -> None:
        pass


def _iterate_new_items(request: Request) -> Iterator[bytes]:
    for item in reversed(request.items):
        if item == _ASSISTANT:
            return
        yield item


def _format_result(result: bytes) -> str:
    try:
        shell_result = msgspec.json.decode(result, type=_ShellResult)
    except msgspec.DecodeError:
        shell_result = None
    if shell_result is None or shell_result.exit_code is None:
        return result.decode()
    status = f"(exit code {shell_result.exit_code})" if shell_result.exit_code else ""
    parts = (shell_result.stdout.rstrip("\n"), shell_result.stderr.rstrip("\n"), status)
    return "\n".join(filter(None, parts))
