"""A job is a detached command. Its outcome and completion notice are committed together, once."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from enum import StrEnum
from itertools import islice

from msgspec import Struct, structs

from santi_estate import lifecycle
from santi_estate.errors import (
    ConflictError,
    InvalidError,
    LimitExceededError,
    NotFoundError,
    Scope,
)
from santi_estate.ids import Timestamp, format_timestamp, new_id
from santi_estate.records import assignments, inbox, incidents, meta
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import SEPARATOR, Table, Txn, join_key
from santi_estate.values import Origin, ProcessRef

MAX_ACTIVE = 1000
UNKNOWN_OUTCOME = incidents.Cause("runtime.job.unknown")


class JobState(StrEnum):
    SUBMITTING = "submitting"  # Stored, with no claim seen yet.
    ACCEPTED = "accepted"  # A sidecar has claimed it.
    RUNNING = "running"
    CANCELLING = "cancelling"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"  # It may have run, in whole or in part.


_J = JobState
TERMINAL_STATES = frozenset({_J.SUCCEEDED, _J.FAILED, _J.TIMED_OUT, _J.CANCELLED, _J.UNKNOWN})

# No transition returns to `submitting` or leaves a terminal state.
JOB_TRANSITIONS: Mapping[tuple[JobState, str], JobState] = {
    (_J.SUBMITTING, "claim"): _J.ACCEPTED,
    (_J.ACCEPTED, "start"): _J.RUNNING,
    (_J.CANCELLING, "claim"): _J.CANCELLING,
    (_J.CANCELLING, "start"): _J.CANCELLING,
    **{(state, "cancel"): _J.CANCELLING for state in _J if state not in TERMINAL_STATES},
    **{
        (state, f"end as {finish_job}"): finish_job
        for state in _J
        if state not in TERMINAL_STATES
        for finish_job in TERMINAL_STATES
    },
}


class Specification(Struct, kw_only=True):
    description: str
    command: str
    cwd: str | None
    timeout_seconds: int
    output_limit_bytes: int
    remind_every_seconds: int | None


class Job(Specification, kw_only=True):
    id: str
    origin: Origin
    stamp: str  # The name of its directory under runtime/jobs/.
    state: JobState = JobState.SUBMITTING
    reason: str | None = None
    exit_code: int | None = None
    created: Timestamp
    updated: Timestamp
    accepted: Timestamp | None = None
    started: Timestamp | None = None
    last_reminded: Timestamp | None = None
    next_reminder: Timestamp | None = None
    finished: Timestamp | None = None
    acknowledged: Timestamp | None = None
    log_bytes: dict[str, int] = {}  # The final size of each stream's log, if it is known.


class Claim(Struct, frozen=True):
    """A job's processes and directory. A copied stamp has a different `device` or `inode`."""

    sidecar: ProcessRef
    keeper: ProcessRef
    device: int
    inode: int


class Progress(Struct):
    """State that is stored only while a job is active."""

    claim: Claim | None = None
    warnings: list[str] = []
    wakes_strand: bool = True  # False once it was cancelled together with its strand.


class JobOutcome(Struct, frozen=True):
    state: JobState
    reason: str | None = None
    exit_code: int | None = None
    finished: Timestamp | None = None
    log_bytes: dict[str, int] = {}


class JobChanged(Struct):
    job: Job


class StampExpiryScheduled(Struct):
    """There is a new row in EXPIRING."""


JOBS: Table[Job] = Table("jobs", Job, "job")
ACTIVE: Table[Progress] = Table("jobs_active", Progress, "active job")
BY_SOUL: Table[None] = Table("jobs_by_soul", None)
BY_STRAND: Table[str] = Table("jobs_by_strand", str)  # Value: the capability digest.
# Key: the digest of a used capability. Value: the specification's digest and the job id.
USED_CAPABILITIES: Table[tuple[str, str]] = Table("job_capabilities", tuple[str, str])
# Key: (time acknowledged, job id). Value: the stamp to remove after the retention period.
EXPIRING: Table[str] = Table("jobs_expiring", str)


def submit_job(
    txn: Txn, origin: Origin, spec: Specification, capability_digest: str, spec_digest: str
) -> tuple[Job, bool]:
    """Return the job for `capability_digest`, and whether this call created it."""
    if job := find_replayed_job(txn, capability_digest, spec_digest):
        return job, False
    STRANDS.require(txn, origin.strand)
    if ACTIVE.count(txn) >= MAX_ACTIVE:
        raise LimitExceededError(
            f"{MAX_ACTIVE} jobs are active, so this one was not created. "
            "Wait for one to end, or cancel one."
        )
    job = Job(
        **structs.asdict(spec),
        id=new_id("job"),
        origin=origin,
        stamp=new_id("stamp"),
        created=txn.now,
        updated=txn.now,
    )
    USED_CAPABILITIES.put(txn, capability_digest, (spec_digest, job.id))
    ACTIVE.put(txn, job.id, Progress())
    BY_SOUL.put(txn, join_key(origin.soul, job.id), None)
    BY_STRAND.put(txn, join_key(origin.strand, job.id), capability_digest)
    _save_job(txn, job)
    return job, True


def find_replayed_job(txn: Txn, capability_digest: str, spec_digest: str) -> Job | None:
    if (spent := USED_CAPABILITIES.get(txn, capability_digest)) is None:
        return None
    if spent[0] != spec_digest:
        raise ConflictError(
            f"This shell call has already created {spent[1]}, and one call can create only one "
            "job. This job was not created: run its `santi job create` in a new shell call."
        )
    return JOBS.require(txn, spent[1])


def record_claim(txn: Txn, job_id: str, claim: Claim, started_seconds: float | None) -> None:
    """Record the claim and the start time that the sidecar has published."""
    job, progress = JOBS.require(txn, job_id), ACTIVE.require(txn, job_id)
    if progress.claim is None:
        _advance_job(job, "claim")
        job.accepted, progress.claim = txn.now, claim
        ACTIVE.put(txn, job.id, progress)
    if started_seconds is not None and job.started is None:
        _advance_job(job, "start")
        job.started = format_timestamp(started_seconds)
        if job.remind_every_seconds:
            job.next_reminder = format_timestamp(started_seconds + job.remind_every_seconds)
    _save_job(txn, job)


def record_warnings(txn: Txn, job_id: str, warnings: list[str], notice: str) -> None:
    progress = ACTIVE.require(txn, job_id)
    progress.warnings = warnings
    ACTIVE.put(txn, job_id, progress)
    _notify_strand(txn, JOBS.require(txn, job_id), notice)


def send_reminder(txn: Txn, job_id: str, notice: str) -> None:
    """Enqueue one reminder, however many were missed, and schedule the next."""
    job = JOBS.require(txn, job_id)
    assert job.remind_every_seconds and job.state not in TERMINAL_STATES
    job.last_reminded = txn.now
    job.next_reminder = format_timestamp(parse_timestamp(txn.now) + job.remind_every_seconds)
    _save_job(txn, job)
    _notify_strand(txn, job, notice)


def request_cancel(txn: Txn, soul: str, job_id: str) -> Job:
    """Record a cancellation request. A job that has ended is unchanged."""
    job = require_owned_job(txn, soul, job_id)
    if job.state not in TERMINAL_STATES:
        _advance_job(job, "cancel")
        _save_job(txn, job)
    return job


def cancel_strand_jobs(txn: Txn, strand_ids: set[str]) -> None:
    """Cancel the active jobs of `strand_ids`. Their notices will wake no strand."""
    for job_id, progress in txn.iterate_cooperatively(list(ACTIVE.scan(txn))):
        origin = JOBS.require(txn, job_id).origin
        if origin.strand in strand_ids:
            progress.wakes_strand = False
            ACTIVE.put(txn, job_id, progress)
            request_cancel(txn, origin.soul, job_id)


def finish_job(txn: Txn, job_id: str, outcome: JobOutcome, notice: str) -> None:
    job = JOBS.require(txn, job_id)
    _advance_job(job, f"end as {outcome.state}")
    job.reason, job.exit_code, job.log_bytes = outcome.reason, outcome.exit_code, outcome.log_bytes
    job.finished, job.next_reminder = outcome.finished or txn.now, None
    _save_job(txn, job)
    _notify_strand(txn, job, notice)
    ACTIVE.delete(txn, job.id)
    if job.state is JobState.UNKNOWN:
        incidents.report_incident(
            txn,
            UNKNOWN_OUTCOME,
            Scope("job", job.id),
            f"The outcome of {job.id} is unknown ({job.reason}), and it will not be run again. "
            "Check its logs and what it was meant to do, then acknowledge it.",
            f"santi --soul {job.origin.soul} job ack {job.id}",
            soul=job.origin.soul,
            strand=job.origin.strand,
        )


def acknowledge_job(txn: Txn, soul: str, job_id: str) -> Job:
    """Start the retention period. Idempotent."""
    job = require_owned_job(txn, soul, job_id)
    if job.state not in TERMINAL_STATES:
        raise InvalidError(
            f"{job.id} is {job.state}, and only a job that has ended can be acknowledged. "
            f"Use `santi job wait {job.id}` or `santi job cancel {job.id}` first."
        )
    if job.acknowledged is None:
        job.acknowledged = txn.now
        _save_job(txn, job)
        _schedule_expiry(txn, txn.now, job)
        incidents.resolve_incident(txn, UNKNOWN_OUTCOME, Scope("job", job.id), "job.ack")
    return job


def purge_expired_jobs(txn: Txn, expired: list[str]) -> None:
    """Delete the jobs with these `EXPIRING` keys. The caller has removed their stamps."""
    for row_key in expired:
        EXPIRING.delete(txn, row_key)
        if job := JOBS.get(txn, row_key.rpartition(SEPARATOR)[2]):
            _delete_job(txn, job)


def purge_strand(txn: Txn, strand_id: str, max_count: int | None = None) -> int:
    """Delete a strand's jobs and expire their stamps. Raise `ConflictError` if one is active."""
    found = [
        JOBS.require(txn, row_key)
        for row_key, _ in islice(BY_STRAND.scan(txn, strand_id), max_count)
    ]
    for job in found:
        require_ended(job)
        if job.acknowledged:
            EXPIRING.delete(txn, join_key(job.acknowledged, job.id))
        _schedule_expiry(txn, format_timestamp(0), job)
        incidents.resolve_incident(txn, UNKNOWN_OUTCOME, Scope("job", job.id), "strand.end")
        _delete_job(txn, job)
    return len(found)


def has_purged_stamps(txn: Txn) -> bool:
    """Whether stamps that `purge_strand` expired have yet to be removed."""
    return next(EXPIRING.scan(txn, format_timestamp(0)), None) is not None


def require_ended(job: Job) -> None:
    """Raise `ConflictError` if `job` is active, which prevents the removal of its strand."""
    if job.state not in TERMINAL_STATES:
        raise ConflictError(
            f"{job.origin.strand} has an active job. Wait for it, or run "
            f"`santi --soul {job.origin.soul} job cancel {job.id}`."
        )


def require_owned_job(txn: Txn, soul: str, job_id: str) -> Job:
    job = JOBS.get(txn, job_id)
    if job is None or job.origin.soul != soul:
        raise NotFoundError(
            f"Soul {soul[:80]!r} has no job {job_id[:80]!r}. Check the id, and --soul.", field="job"
        )
    return job


def iter_newest_jobs(txn: Txn, soul: str | None, after: str | None) -> Iterator[tuple[str, Job]]:
    """Iterate over the jobs of `soul`, or of all souls if it is None."""
    if soul is None:
        return JOBS.scan(txn, after=after, reverse=True)
    found = BY_SOUL.scan(txn, soul, after=after, reverse=True)
    return ((job_id, JOBS.require(txn, job_id)) for job_id, _ in found)


def parse_timestamp(time: Timestamp) -> float:
    return datetime.fromisoformat(time).timestamp()


def _advance_job(job: Job, event: str) -> None:
    job.state = lifecycle.get_next_state(JOB_TRANSITIONS, job.id, job.state, event)


def _save_job(txn: Txn, job: Job) -> None:
    job.updated = txn.now
    before = JOBS.get(txn, job.id)
    meta.update_state_counts(txn, JOBS, before.state if before else None, job.state)
    JOBS.put(txn, job.id, job)
    txn.emit(JobChanged(job))


def _notify_strand(txn: Txn, job: Job, notice: str) -> None:
    source = f"job:{job.id}"
    if ACTIVE.require(txn, job.id).wakes_strand:
        inbox.enqueue_notice(txn, job.origin.strand, source, notice, coalesce=source)
    else:
        assignments.defer_message(txn, job.origin.strand, source, notice)


def _schedule_expiry(txn: Txn, time: Timestamp, job: Job) -> None:
    EXPIRING.put(txn, join_key(time, job.id), job.stamp)
    txn.emit(StampExpiryScheduled())


def _delete_job(txn: Txn, job: Job) -> None:
    row_key = join_key(job.origin.strand, job.id)
    USED_CAPABILITIES.delete(txn, BY_STRAND.require(txn, row_key))
    BY_STRAND.delete(txn, row_key)
    BY_SOUL.delete(txn, join_key(job.origin.soul, job.id))
    meta.update_state_counts(txn, JOBS, job.state, None)
    JOBS.delete(txn, job.id)
