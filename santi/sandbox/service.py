"""One server's sandbox: its policies, its rulesets and its process tags."""

from functools import cached_property
from typing import NoReturn, Self

import trio
from msgspec import Struct

from santi.config.settings import Settings
from santi.files.trees import make_directories
from santi.sandbox.confinement import Sandbox
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.policy_builder import PolicyBuilder
from santi.sandbox.tag_allocator import TagAllocator
from santi.sandbox.tags import UNCONFINED_KINDS, Tag, TagKind

UNAVAILABLE_REMEDY = (
    "Every shell call waits for approval and then runs unconfined. To run a soul's calls "
    "unconfined without approval: santi soul set SOUL --sandbox off"
)
_RULESET_IDLE_SECONDS = 30


class Containment(Struct, frozen=True):
    """How one child is identified and confined. If `policy` is None, it is only tagged."""

    sandbox: Sandbox
    policy: SandboxPolicy | None
    tag: Tag


class SandboxService:
    """Use it only while holding the estate's lock, and close it afterwards."""

    def __init__(self, settings: Settings) -> None:
        self.policies = PolicyBuilder(settings)
        self.kernel_sandbox = Sandbox()
        self.support = self.kernel_sandbox.support
        self._home = settings.home

    def start(self) -> Self:
        """End the shell and MCP processes of earlier servers, and start the watchdog. Blocking."""
        _ = self.tags
        return self

    @cached_property
    def tags(self) -> TagAllocator:
        return TagAllocator(make_directories(self._home) / "tags")

    def create_containment(self, policy: SandboxPolicy | None, kind: TagKind) -> Containment:
        if policy is None:
            kind = UNCONFINED_KINDS.get(kind, kind)
        return Containment(self.kernel_sandbox, policy, self.tags.allocate_tag(kind))

    async def expire_rulesets(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        task_status.started()
        while True:
            await trio.sleep(_RULESET_IDLE_SECONDS)
            self.kernel_sandbox.close_unused_rulesets()

    def close(self) -> None:
        """Kill the remaining shell and MCP processes. Jobs continue. Blocking."""
        if "tags" in vars(self):
            self.tags.close()
        self.kernel_sandbox.close()
