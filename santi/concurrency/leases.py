"""Deferring the closing of a replaced resource until its users have finished."""

import trio


class LeaseCounter:
    """A `with` block holds one lease."""

    def __init__(self) -> None:
        self.count = 0
        self.is_retired = False
        self.drained = trio.Event()  # Set once the resource is retired and has no lease.

    def retire(self) -> None:
        self.is_retired = True
        if not self.count:
            self.drained.set()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if self.is_retired and not self.count:
            self.drained.set()
