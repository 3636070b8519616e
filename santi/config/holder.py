"""The one reference through which a running server reads its settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from santi.config.settings import Settings


@dataclass(slots=True)
class SettingsHolder:
    """`current` is an immutable snapshot, and is only ever replaced atomically.

    A component keeps the holder and reads `current` at each use. It copies a value at construction
    only if changing that value requires a restart.
    """

    current: Settings
    _waiters: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot, init=False)

    def swap_settings(self, settings: Settings) -> None:
        self.current = settings
        self._waiters.unpark_all()

    async def wait_for_swap(self, snapshot: Settings, timeout_seconds: float = math.inf) -> bool:
        """Return True once `current` is not `snapshot`, or False after `timeout_seconds`."""
        if self.current is snapshot:
            with trio.move_on_after(timeout_seconds):
                await self._waiters.park()
        return self.current is not snapshot

    def derive[T](self, build: Callable[[Settings], T]) -> Callable[[], T]:
        """Return a getter for `build(current)`, which is evaluated now and after each swap."""
        snapshot, value = self.current, build(self.current)

        def get_value() -> T:
            nonlocal snapshot, value
            if snapshot is not self.current:
                snapshot, value = self.current, build(self.current)
            return value

        return get_value
