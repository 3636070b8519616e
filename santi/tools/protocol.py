"""The tool interface. Every tool call is a durable effect."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from santi.providers.protocol import ToolSpec
from santi.sandbox.permissions import Permissions
from santi_estate.storage.table import Txn
from santi_estate.values import FileWrite, ImagePart, Origin, ProcessRef

Output = str | dict[str, Any]


class Invocation(Struct, frozen=True):
    origin: Origin
    arguments: dict[str, Any]
    # The soul's declared environment overlaid by the strand's, with `env://` still unresolved.
    declared: Mapping[str, str]
    # Commits `dispatching`. A tool awaits it once, before any external side effect, and must not
    # act if it raises. The next boot terminates the given process if it is still running, or
    # settles the given write from its hashes.
    dispatch: Callable[[ProcessRef | FileWrite | None], Awaitable[None]]
    permissions: Permissions = Permissions()
    is_approved: bool = False


class Outcome(Struct, frozen=True):
    """The result of a call whose effect is `confirmed`."""

    output: Output
    # Runtime notices for the timeline, placed after the round's results.
    notices: Sequence[str] = ()
    # Shown to the model after `output`. Create each with `santi.files.images.scale_image`.
    images: Sequence[ImagePart] = ()


class ToolError(Exception):
    """The call has no outcome. The message is sent to the model.

    Before `dispatch` the effect becomes `not_dispatched`; after it, `unknown`.
    """


class EscalationRequiredError(Exception):
    """Raised before `dispatch`. Once the operator approves the call, it is run again."""


class Tool(Protocol):
    @property
    def kind(self) -> str:
        """The effect's kind, such as `shell`."""

    @property
    def spec(self) -> ToolSpec: ...

    async def run(self, call: Invocation) -> Outcome | Callable[[Txn], Outcome]:
        """Execute `call`. On cancellation, leave no process running and no connection open.

        A tool that acts only on the estate returns a ceremony instead, and does not call
        `dispatch`: its writes then commit together with its result.
        """


# The call stays open, and the ending of its child stores the result.
DEFERRED_OUTCOME = Outcome("")
