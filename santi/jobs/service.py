"""The job service: creating, reading, cancelling and purging jobs, and reading their logs."""

import logging
import os
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal, NoReturn

import msgspec
import trio
from msgspec import Struct, structs

from santi.concurrency.notifier import KeyedNotifier, wait_until
from santi.config.holder import SettingsHolder
from santi.files.trees import remove_tree
from santi.files.workspaces import Workspaces
from santi.jobs import logs
from santi.jobs.capabilities import CAPABILITY_VARIABLE, JobCapabilities, compute_digest
from santi.jobs.launch import LaunchSpec
from santi.jobs.monitor import JobMonitor
from santi.jobs.request import JobRequest
from santi.jobs.stamps import Stamp, get_stamp_path
from santi.jobs.watching import RenameWatcher, WallClockTimer
from santi.processes.environment import EnvironmentWall, build_origin_variables
from santi.processes.spawn import ProcessSpec, build_bash_argv
from santi.sandbox.permissions import get_permissions
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.service import SandboxService
from santi.sandbox.tags import TagKind
from santi.security.agent_tokens import AgentTokens
from santi.security.secrets import Secrets, list_signing_seeds
from santi_estate.errors import ConflictError, ForbiddenError, UnauthorizedError, UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.records.jobs import (
    ACTIVE,
    EXPIRING,
    JOBS,
    TERMINAL_STATES,
    USED_CAPABILITIES,
    Job,
    JobChanged,
    Specification,
    find_replayed_job,
    parse_timestamp,
    purge_expired_jobs,
    request_cancel,
    require_owned_job,
    submit_job,
)
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import SEPARATOR
from santi_estate.values import Origin

_CANCEL_WAIT_SECONDS = 1
_STARTUP_BATCH_SIZE = (
    20  # Monitors started per loop iteration at boot. Their endings share a commit.
)
_CLAIM_WAIT_SECONDS = 30
_log = logging.getLogger(__name__)
_PURGE_BATCH_SIZE = 100


class LogPage(Struct):
    job: str
    stream: str
    cursor: str
    next: str
    eof: bool
    data: str
    incomplete: bool = False


class JobService:
    def __init__(
        self,
        estate: Estate,
        settings: SettingsHolder,
        workspaces: Workspaces,
        secrets: Secrets,
        sandbox: SandboxService,
        api_url: str,
        agent_tokens: AgentTokens,
    ) -> None:
        self._estate, self._workspaces, self._secrets = estate, workspaces, secrets
        self._root = settings.current.paths.runtime_root / "jobs"
        self._settings, self._sandbox = settings, sandbox
        self.retention_alarm = WallClockTimer()
        self._api_url, self._agent_tokens = api_url, agent_tokens
        self._get_wall = settings.derive(
            lambda current: EnvironmentWall(list_signing_seeds(current, os.environ), secrets.add)
        )
        self._capabilities = JobCapabilities()
        self._rename_watcher = RenameWatcher()
        self._monitors: dict[str, JobMonitor] = {}
        self._changes = KeyedNotifier()
        self._nursery: trio.Nursery | None = None

    async def run(
        self,
        is_copy: bool = False,
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Monitor every active job. Cancelling this task leaves the jobs running.

        With `is_copy`, the active jobs belong to the original runtime: they are not signalled, and
        all are recorded as ended before `task_status.started()`.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._rename_watcher.run)
            nursery.start_soon(_wake_on_reload, self._settings, self.retention_alarm)
            nursery.start_soon(
                purge_expired, self._estate, self._root, self._settings, self.retention_alarm
            )
            with self._estate.read() as txn:
                active = [JOBS.require(txn, job_id) for job_id, _ in ACTIVE.scan(txn)]
            self._nursery = nursery
            try:
                for count, job in enumerate(active, 1):
                    self._start_monitor(job, None, is_inherited=is_copy)
                    if count % _STARTUP_BATCH_SIZE == 0:
                        await trio.lowlevel.checkpoint()
                for job in active if is_copy else ():
                    await self._wait_for_ending(job, _CLAIM_WAIT_SECONDS)
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._nursery = None

    def issue_capability_variables(self, origin: Origin) -> dict[str, str]:
        """Return the environment variables that let one shell call create one job."""
        return {CAPABILITY_VARIABLE: self._capabilities.issue_capability(origin)}

    def check_capability_strand(self, capability: str, strand: str) -> None:
        """Raise `ForbiddenError` if `capability` was issued to a strand other than `strand`."""
        digest = compute_digest(capability.encode(errors="replace"))
        with self._estate.read() as txn:
            used = USED_CAPABILITIES.get(txn, digest)
            job = JOBS.get(txn, used[1]) if used else None
        if not capability:
            return  # `create_job` reports it.
        if (job.origin if job else self._capabilities.require_origin(digest)).strand != strand:
            raise ForbiddenError(
                f"This job capability is another strand's. Use this call's {CAPABILITY_VARIABLE}."
            )

    async def create_job(self, capability: str | None, request: JobRequest) -> Job:
        """Return once the job is stored and claimed. Cancelling this does not stop the job."""
        if not capability:
            raise UnauthorizedError(
                "A job can be created only from a soul's shell, which holds the capability that "
                "binds it to the strand it will wake. Ask the soul to run `santi job create`."
            )
        spec = request.build_specification()
        digests = (
            compute_digest(capability.encode(errors="replace")),
            compute_digest(msgspec.json.encode(spec)),
        )
        with self._estate.read() as txn:
            job = find_replayed_job(txn, *digests)
        monitor = None
        if job is None:
            origin = self._capabilities.require_origin(digests[0])
            launch_spec = self._build_launch_spec(spec, origin)
            job, was_created = await self._estate.commit(
                submit_job, origin, self._mask_specification(spec), *digests
            )
            launch_spec = self._add_token(launch_spec, job)
            # No checkpoint follows the commit, so a client disconnect cannot prevent the launch.
            monitor = self._start_monitor(job, launch_spec) if was_created else None
        job = await self._wait_for_ending(job, _CLAIM_WAIT_SECONDS, or_claimed=True)
        if job.accepted is None:
            cause = f" ({monitor.launch_error})" if monitor and job.state in TERMINAL_STATES else ""
            raise UnavailableError(
                f"No sidecar has claimed {job.id}{cause}, and it is {job.state}. "
                "If it has failed, it never ran: create it again in a new shell call."
            )
        return job

    async def get_job(self, soul: str, job_id: str, wait_seconds: float = 0) -> Job:
        """Return the job once it has ended, or after `wait_seconds`."""
        with self._estate.read() as txn:
            job = require_owned_job(txn, soul, job_id)
        return await self._wait_for_ending(job, wait_seconds) if wait_seconds else job

    async def cancel_job(self, soul: str, job_id: str) -> Job:
        """Durably request cancellation. The job is `cancelling` if its payload is slow to exit."""
        job = await self._estate.commit(request_cancel, soul, job_id)
        return await self._wait_for_ending(job, _CANCEL_WAIT_SECONDS)

    async def read_log_page(
        self, soul: str, job_id: str, stream: Literal["stdout", "stderr"], cursor: int, limit: int
    ) -> LogPage:
        job = await self.get_job(soul, job_id)
        stamp = Stamp(self._root, job)
        truncation = logs.describe_truncation(stamp, job, stream)
        path, final = stamp.get_log_path(stream), job.state in TERMINAL_STATES and not truncation
        try:
            read = partial(logs.read_page, path, cursor, limit, self._secrets, final=final)
            page = await trio.to_thread.run_sync(read)
        except OSError as error:
            raise UnavailableError(f"{path} cannot be read ({error.strerror}). Check it.") from None
        # A client that reads until `eof` must get an error, not an endless run of empty pages.
        if truncation and page.eof and not page.text:
            raise ConflictError(f"{truncation} Copy it again from the original runtime/.")
        eof = page.eof and not truncation
        return LogPage(
            job.id, stream, str(cursor), str(page.next), eof, page.text, bool(truncation)
        )

    def _build_launch_spec(self, spec: Specification, origin: Origin) -> LaunchSpec:
        argv = build_bash_argv(spec.command)
        reserved = {
            **build_origin_variables(origin),
            "SANTI_API_URL": self._api_url,
            "SANTI_SOUL_MEMORY_DIR": str(self._workspaces.get_soul_directory(origin.soul)),
            "SANTI_STRAND_MEMORY_DIR": str(self._workspaces.get_strand_directory(origin.strand)),
        }
        with self._estate.read() as txn:
            permissions = get_permissions(txn, STRANDS.require(txn, origin.strand))
        cwd = self._workspaces.resolve_cwd(spec.cwd, origin, permissions.project_directory)
        policy = self._select_policy(origin)
        defaults = self._sandbox.policies.prepare_variables(policy, origin)
        variables, _ = self._get_wall().build_variables(defaults, reserved)
        containment = self._sandbox.create_containment(policy, TagKind.JOB)
        return LaunchSpec(ProcessSpec(argv, cwd.path, variables, containment), cwd.was_created)

    def _select_policy(self, origin: Origin) -> SandboxPolicy | None:
        """Escalation is not inherited, but without a sandbox the approved call is the only gate."""
        with self._estate.read() as txn:
            permissions = get_permissions(txn, STRANDS.require(txn, origin.strand))
        if permissions.sandbox == "isolated":
            raise UnauthorizedError('A soul with sandbox="isolated" cannot create jobs.')
        if not self._sandbox.support.is_available:
            return None
        return self._sandbox.policies.build_policy(permissions, origin.soul, origin.strand)

    def _add_token(self, launch_spec: LaunchSpec, job: Job) -> LaunchSpec:
        """Give a confined job its scoped token. An unconfined job gets no credential."""
        process = launch_spec.process
        if process.containment.policy is None:
            return launch_spec
        variables = {**process.variables, "SANTI_API_KEY": self._agent_tokens.issue_token(job.id)}
        return structs.replace(launch_spec, process=structs.replace(process, variables=variables))

    def _mask_specification(self, spec: Specification) -> Specification:
        """Mask secrets that the creating shell expanded. Only the payload gets them unmasked."""
        mask = self._secrets.mask
        return structs.replace(
            spec,
            description=mask(spec.description),
            command=mask(spec.command),
            cwd=spec.cwd and mask(spec.cwd),
        )

    def _start_monitor(
        self, job: Job, launch_spec: LaunchSpec | None, *, is_inherited: bool = False
    ) -> JobMonitor:
        stamp = Stamp(self._root, job)
        monitor = JobMonitor(
            self._estate,
            self._secrets,
            self._sandbox.tags,
            self._rename_watcher,
            stamp,
            job.id,
            is_inherited=is_inherited,
        )

        async def run_monitor() -> None:
            try:
                await monitor.run(launch_spec)
            except Exception:
                _log.exception("%s is not monitored until the server restarts", job.id)
            finally:
                del self._monitors[job.id]

        if self._nursery is not None:
            self._monitors[job.id] = monitor
            self._nursery.start_soon(run_monitor, name=job.id)
        return monitor

    async def _wait_for_ending(
        self, job: Job, timeout_seconds: float, *, or_claimed: bool = False
    ) -> Job:
        """Return the job once it has ended, or its current record after `timeout_seconds`."""

        def read_job() -> Job:
            with self._estate.read() as txn:
                return JOBS.require(txn, job.id)

        def is_done(current: Job) -> bool:
            return current.state in TERMINAL_STATES or bool(or_claimed and current.accepted)

        return await wait_until(self._changes, job.id, read_job, is_done, timeout_seconds)

    def on_job_changed(self, change: JobChanged) -> None:
        self._changes.notify(change.job.id)
        if monitor := self._monitors.get(change.job.id):
            monitor.wake()


async def _wake_on_reload(settings: SettingsHolder, alarm: WallClockTimer) -> NoReturn:
    while True:
        await settings.wait_for_swap(settings.current)
        alarm.wake()


async def purge_expired(
    estate: Estate, root: Path, settings: SettingsHolder, alarm: WallClockTimer
) -> NoReturn:
    with alarm:
        while True:
            with estate.read() as txn:
                rows = list(islice(EXPIRING.scan(txn), _PURGE_BATCH_SIZE))
            retention_seconds = settings.current.jobs.acknowledged_retention_seconds
            expiry_times = [
                parse_timestamp(at.partition(SEPARATOR)[0]) + retention_seconds for at, _ in rows
            ]
            now = time.time()
            if expired := dict(
                row for row, at in zip(rows, expiry_times, strict=True) if at <= now
            ):
                # Remove the files first, so that a crash leaves no stamp without a record.
                await trio.to_thread.run_sync(_remove_stamps, root, list(expired.values()))
                await estate.commit_with_retry(purge_expired_jobs, list(expired))
            else:
                await alarm.sleep_until(expiry_times[0] if expiry_times else None)


def _remove_stamps(root: Path, stamps: list[str]) -> None:
    for stamp in stamps:
        try:
            remove_tree(get_stamp_path(root, stamp))
        except OSError as error:
            _log.warning("%s could not be removed from %s: %s", stamp, root, error)
