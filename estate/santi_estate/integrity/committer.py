"""Group commit: runs queued ceremonies under one fsync, then delivers their signals."""

import contextlib
import logging
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, NamedTuple, NoReturn

import lmdb
import outcome
import trio

from santi_estate.errors import CorruptEstateError, SantiError, UnavailableError
from santi_estate.ids import format_timestamp
from santi_estate.integrity.copy_guard import Guard
from santi_estate.integrity.file_loss import LossDetector
from santi_estate.integrity.store import Store, translate_write_error
from santi_estate.records import copy_incidents
from santi_estate.records.meta import GENESIS, GENESIS_KEY
from santi_estate.storage.hooks import NO_HOOKS, Hooks
from santi_estate.storage.table import Table, Txn

_GIL_SWITCH_SECONDS = 0.001
_RETRY_INTERVAL_SECONDS = 0.5
_FILE_LOST_MESSAGE = "The estate file was deleted, moved or replaced, so the server is stopping."
_log = logging.getLogger(__name__)


class BatchCommitted(NamedTuple):
    """The committer's own signal, once per transaction, whether or not it succeeded."""

    seconds: float
    ceremony_count: int


class CommitOptions(NamedTuple):
    """How the committer shares time with the event loop. A simulation replaces all of it."""

    is_under_load: Callable[[], bool] = lambda: False
    batch_seconds: float = 0.008  # No ceremony joins a batch after this long.
    batch_seconds_under_load: float = 0.003
    max_block_seconds: float = (
        0.008  # A long ceremony then yields to the loop, in `Txn.iterate_cooperatively`.
    )
    start_thread: Callable[..., None] = trio.lowlevel.start_thread_soon
    create_guard: Callable[[Store], Guard] = Guard


_DEFAULT_OPTIONS = CommitOptions()


class _QueuedCeremony:
    __slots__ = ("ceremony", "result", "signals", "task")

    def __init__(self, ceremony: Callable[[Txn], object]) -> None:
        self.ceremony = ceremony
        self.task = trio.lowlevel.current_task()
        self.result: outcome.Outcome[object] | None = None
        self.signals: list[object] = []


class _LoopHandoff:
    """Blocks the event loop while the worker applies ceremonies, alternating if that takes long."""

    def __init__(self, max_block_seconds: float) -> None:
        self._max_block_seconds = max_block_seconds
        self._loop_lock, self._worker_lock = threading.Lock(), threading.Lock()
        self._loop_lock.acquire()
        self._worker_lock.acquire()
        self._is_finished = False
        self._block_start_time = time.monotonic()

    async def block_loop(self) -> None:
        """Block the event loop until the worker calls `end`. It cannot be cancelled."""
        while self._loop_lock.acquire() and not self._is_finished:
            await trio.lowlevel.cancel_shielded_checkpoint()
            self._worker_lock.release()

    def yield_if_due(self) -> None:
        if time.monotonic() > self._block_start_time + self._max_block_seconds:
            self._loop_lock.release()
            self._worker_lock.acquire()
            self._block_start_time = time.monotonic()

    def release_loop(self) -> None:
        self._is_finished = True
        self._loop_lock.release()


class Estate:
    """Reads happen on the loop. Writes queue for `run`, which must outlive every writer."""

    def __init__(
        self, store: Store, hooks: Hooks = NO_HOOKS, options: CommitOptions = _DEFAULT_OPTIONS
    ) -> None:
        self.store, self._hooks, self._options = store, hooks, options
        self.read = store.read
        self.guard = store.exit_stack.enter_context(options.create_guard(store))
        self.loss = LossDetector(store)
        self._has_write_error = False  # From a failed write until space is available again.
        self._failed_txnid = 0  # The last commit before that write.
        self._has_damage = False
        self._queue: deque[_QueuedCeremony] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._listeners: dict[type, list[Callable[[Any], object]]] = defaultdict(list)

    def is_rejecting_writes(self) -> bool:
        return self._has_write_error or self._has_damage or self.loss.check_path()

    def add_listeners[S](self, signal: type[S], *listeners: Callable[[S], object]) -> None:
        """Call `listeners` on the loop after the commit, even if its caller was cancelled."""
        self._listeners[signal].extend(listeners)

    def read_record[T](self, table: Table[T], row_key: str) -> T:
        """Return the record at `row_key` in a new read transaction, or raise `NotFoundError`."""
        with self.read() as txn:
            return table.require(txn, row_key)

    async def commit[**P, R](
        self, ceremony: Callable[Concatenate[Txn, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Return the ceremony's result once it is on disk. If this raises, nothing was stored.

        A queued ceremony cannot be cancelled, so the caller always gets its outcome. The one
        exception is a commit during which the file is lost: it raises, but is in the rescue estate.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._queue.append(_QueuedCeremony(lambda txn: ceremony(txn, *args, **kwargs)))
        self._idle.unpark()
        result: R = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return result

    async def commit_with_retry[**P, R](
        self, ceremony: Callable[Concatenate[Txn, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Commit `ceremony`, retrying every 0.5 s while it raises `UnavailableError`."""
        while True:
            try:
                return await self.commit(ceremony, *args, **kwargs)
            except UnavailableError:
                await trio.sleep(_RETRY_INTERVAL_SECONDS)

    async def run(self) -> NoReturn:
        # The worker needs the GIL back once after each fsync, and a busy loop would keep it 5 ms.
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.guard.monitor_copiers, self.commit_with_retry)
            while True:
                if not self._queue:
                    await self._idle.park()
                had_write_error = self._has_write_error
                if not self.guard.is_ready():
                    await self.guard.prepare_commit()
                self._deliver_results(await self._commit_unless_lost())
                if reason := self.guard.finish_commit():
                    nursery.start_soon(
                        self.commit_with_retry, copy_incidents.report_unprotected, reason
                    )
                if self._has_write_error and not had_write_error:
                    nursery.start_soon(self._probe_until_writable)
        raise AssertionError("unreachable")

    async def _probe_until_writable(self) -> None:
        """Detect recovery even if nobody else writes again.

        After a failed header write LMDB rejects reads too, and this then stops the server.
        """
        while self._has_write_error:
            await trio.sleep(_RETRY_INTERVAL_SECONDS)
            with contextlib.suppress(CorruptEstateError, UnavailableError):
                self.store.read_genesis()  # Unlike a ceremony, this lets LMDB's error propagate.
                await self.commit(
                    lambda txn: GENESIS.put(txn, GENESIS_KEY, GENESIS.require(txn, GENESIS_KEY))
                )

    async def _commit_unless_lost(self) -> list[_QueuedCeremony]:
        """The path is checked after the fsync too, so no acknowledgement follows its loss."""
        if self.loss.check_path() or self.loss.check_header():
            batch = list(self._queue)
            self._queue.clear()
            _fail_batch(
                batch, lambda: UnavailableError(f"{_FILE_LOST_MESSAGE} Nothing was stored.")
            )
            return batch
        self.guard.renew_snapshot()
        start_time = time.monotonic()
        batch = await self._commit_batch()
        self._notify_listeners(BatchCommitted(time.monotonic() - start_time, len(batch)))
        if self.loss.check_path():
            message = f"{_FILE_LOST_MESSAGE} This request may be in the rescue estate."
            _fail_batch(batch, lambda: UnavailableError(message))
        return batch

    async def _commit_batch(self) -> list[_QueuedCeremony]:
        """One worker thread runs the whole transaction, as LMDB requires.

        py-lmdb releases the GIL at every put, so a writer that competed with the loop would be
        very slow. The loop is therefore blocked while the ceremonies are applied, for a bounded
        time, and resumes during the fsync. That also lets a ceremony read the loop's state safely.
        A long ceremony periodically yields one loop iteration, through `Txn.iterate_cooperatively`.
        """
        batch: list[_QueuedCeremony] = []
        options = self._options
        handoff = _LoopHandoff(options.max_block_seconds)
        batch_seconds = (
            options.batch_seconds_under_load if options.is_under_load() else options.batch_seconds
        )
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        options.start_thread(
            partial(self._run_transaction, batch, handoff, batch_seconds),
            lambda result: token.run_sync_soon(trio.lowlevel.reschedule, task, result),
        )
        await handoff.block_loop()
        try:
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        except lmdb.Error as error:
            _fail_batch(batch, partial(self._record_error, error))
        else:
            self.store.advance_witness()
            # A small or empty transaction can succeed while ordinary ones still fail.
            if (
                self._has_write_error
                and self.store.env.info()["last_txnid"] > self._failed_txnid
                and not self.guard.headroom.is_exhausted()
            ):
                self._has_write_error = False
        return batch

    def _record_error(self, error: lmdb.Error) -> SantiError:
        santi_error = translate_write_error(error)
        if isinstance(santi_error, CorruptEstateError):
            self._has_damage = True
        elif isinstance(santi_error, UnavailableError):
            if not self._has_write_error:
                _log.error("the estate cannot be written: %s", error)
            self._has_write_error = True
            self._failed_txnid = self.store.env.info()["last_txnid"]
        return santi_error

    def _run_transaction(
        self, batch: list[_QueuedCeremony], handoff: _LoopHandoff, batch_seconds: float
    ) -> None:
        try:
            batch.append(self._queue.popleft())
            raw = self.store.env.begin(write=True)
            deadline = time.monotonic() + batch_seconds
            self._apply_ceremony(batch[0], raw, handoff)
            while self._queue and time.monotonic() < deadline:
                batch.append(self._queue.popleft())
                self._apply_ceremony(batch[-1], raw, handoff)
        finally:
            handoff.release_loop()
        raw.commit()

    def _apply_ceremony(
        self, entry: _QueuedCeremony, parent: lmdb.Transaction[bytes], handoff: _LoopHandoff
    ) -> None:
        try:
            with self.store.env.begin(write=True, parent=parent) as raw:
                txn = Txn(
                    raw,
                    self.store.dbs,
                    format_timestamp(),
                    self._hooks,
                    self.store.leaf_verifiers,
                    handoff.yield_if_due,
                )
                value = entry.ceremony(txn)
            entry.result, entry.signals = outcome.Value(value), txn.signals
        except lmdb.Error as error:
            entry.result = outcome.Error(self._record_error(error))
        except Exception as error:
            self._has_damage |= isinstance(error, CorruptEstateError)
            entry.result = outcome.Error(error)

    def _deliver_results(self, batch: list[_QueuedCeremony]) -> None:
        for entry in batch:
            for signal in entry.signals:
                self._notify_listeners(signal)
            assert entry.result is not None
            trio.lowlevel.reschedule(entry.task, entry.result)
            entry.result = None  # Break the traceback's cycle, which would retain the arguments.

    def _notify_listeners(self, signal: object) -> None:
        for listener in self._listeners.get(type(signal), ()):
            try:
                listener(signal)
            except Exception:
                _log.exception("a listener for %s failed", type(signal).__name__)


def _fail_batch(batch: list[_QueuedCeremony], make_error: Callable[[], SantiError]) -> None:
    for entry in batch:
        entry.result, entry.signals = outcome.Error(make_error()), []
