"""`santi job`."""

import os
from functools import partial
from urllib.parse import quote

import click

from santi_cli.framework import Session, create_group, limit_option
from santi_cli.output import print_json, print_stderr, write_stdout
from santi_cli.polling import NO_TIMEOUT, poll_record, retry_transient_errors, wait_for_state_change
from santi_contract.http_client import Client, CommandError, build_path

_ACTIVE_STATES = ("submitting", "accepted", "running", "cancelling")
_COLUMNS = {"id": "id", "state": "state", "exit": "exit_code", "created": "created"}
_MAX_PAGE_BYTES = 262_144
_FOLLOW_SECONDS = 0.2
_CREATE_EXAMPLE = (
    'santi job create "compile release" "cargo build --release" --timeout-seconds 3600'
)

command = create_group(
    "job",
    "Jobs: commands that outlive the turn and the server.",
    example=f"{_CREATE_EXAMPLE}\nsanti job list",
)


@command.command("create", example=_CREATE_EXAMPLE)
@click.argument("description")
@click.argument("command")
@click.option("--cwd", help="soul://PATH, strand://PATH or a path under the execution root.")
@click.option("--timeout-seconds", type=int, metavar="N", help="Kill it after N seconds (3600).")
@click.option("--output-limit-bytes", type=int, metavar="N", help="The output limit (16 MiB).")
@click.option("--remind-every-seconds", type=int, metavar="N", help="The progress report interval.")
@click.pass_obj
def create_job(session: Session, /, **request: object) -> None:
    """Start a bash command in the background. Its strand is woken when it ends.

    This works only in a soul's shell, once for each shell call. The command starts in --cwd, or
    else in the execution root, not in the shell's current directory.
    """
    if not (capability := os.environ.get("SANTI_JOB_CREATE_CAPABILITY")):
        raise CommandError(
            "A job can be created only from a soul's shell call, whose SANTI_JOB_CREATE_CAPABILITY "
            "binds it to the strand that it will wake. Neither a terminal nor another job has one: "
            "ask the soul to run this command."
        )
    headers = {"x-santi-job-capability": capability}
    print_json(session.client.request_json("POST", "/jobs", request, headers=headers))


@command.command("list", example="santi job list\nsanti job list --all")
@click.option("--all", "every_soul", is_flag=True, help="Every soul's jobs.")
@limit_option
@click.pass_obj
def list_jobs(session: Session, every_soul: bool, limit: int) -> None:
    """List a soul's jobs, the newest first."""
    session.reject_filter_flags("strand", *(["soul"] if every_soul else []))
    _get_soul_client(session)
    columns = _COLUMNS | ({"soul": "origin.soul"} if every_soul else {})
    columns["description"] = "description"
    session.print_list("/jobs", columns, limit, all="true" if every_soul else None)


@command.command("get", example="santi job get JOB_ID")
@click.argument("job")
@click.pass_obj
def get_job(session: Session, job: str) -> None:
    """Show a job."""
    print_json(_get_soul_client(session).get(build_path("jobs", job)))


@command.command("wait", example="santi job wait JOB_ID --timeout-seconds 60")
@click.argument("job")
@click.option("--timeout-seconds", type=click.IntRange(0), metavar="N", help="Time out after N.")
@click.pass_obj
def wait_for_job(session: Session, job: str, timeout_seconds: int | None) -> None:
    """Wait for a job to end, and show it. The exit status is 0 only if it succeeded."""
    seconds = NO_TIMEOUT if timeout_seconds is None else timeout_seconds
    record = wait_for_state_change(
        _get_soul_client(session), build_path("jobs", job), _ACTIVE_STATES, seconds
    )
    print_json(record)
    if record["state"] != "succeeded":
        qualifier = "still " if record["state"] in _ACTIVE_STATES else ""
        raise CommandError(
            f"The state of {job} is {qualifier}{record['state']}. `santi job logs` has its output."
        )


@command.command("logs", example="santi job logs JOB_ID --cursor 0\nsanti job logs JOB_ID --follow")
@click.argument("job")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), default="stdout")
@click.option("--cursor", type=click.IntRange(0), default=0, metavar="N", help="Start at byte N.")
@click.option("--limit", type=int, metavar="N", help="Read about N bytes at a time (65536).")
@click.option("--follow", "-f", is_flag=True, help="Stream the output until the job ends.")
@click.pass_obj
def print_job_logs(
    session: Session, job: str, stream: str, cursor: int, limit: int | None, follow: bool
) -> None:
    """Read a job's output: one page, with the cursor of the next."""
    client = _get_soul_client(session)
    if follow:
        _follow_log(client, job, stream, cursor, _MAX_PAGE_BYTES if limit is None else limit)
        return
    page = client.get(build_path("jobs", job, "logs"), stream=stream, cursor=cursor, limit=limit)
    if session.is_json_output:
        print_json(page)
        return
    write_stdout(page["data"])
    if page.get("incomplete"):
        print_stderr("\nThis log is incomplete: the file is shorter than what the job printed.")
    if not page["eof"]:
        print_stderr(f"\nMore remains: use --cursor {page['next']}, or --follow.")


@command.command("cancel", example="santi job cancel JOB_ID")
@click.argument("job")
@click.pass_obj
def cancel_job(session: Session, job: str) -> None:
    """Terminate a job and all of its descendant processes."""
    print_json(_get_soul_client(session).post(build_path("jobs", job, "cancel")))


@command.command("ack", example="santi job ack JOB_ID")
@click.argument("job")
@click.pass_obj
def acknowledge_job(session: Session, job: str) -> None:
    """Acknowledge a job that has ended. It is purged, with its logs, after the retention period."""
    print_json(_get_soul_client(session).post(build_path("jobs", job, "ack")))


def _follow_log(client: Client, job: str, stream: str, cursor: int, limit: int) -> None:
    path = build_path("jobs", job)
    # The state is read before the log, so that the last iteration starts after the last write.
    state = client.get(path)["state"]
    while True:
        read = partial(client.get, f"{path}/logs", stream=stream, cursor=cursor, limit=limit)
        page = retry_transient_errors(read)
        write_stdout(page["data"])
        cursor = page["next"]
        if page["eof"]:
            if state not in _ACTIVE_STATES:
                return
            state = retry_transient_errors(partial(poll_record, client, path, _FOLLOW_SECONDS))[
                "state"
            ]


def _get_soul_client(session: Session) -> Client:
    session.client.headers["x-santi-soul-id"] = quote(session.resolve_soul(), safe="")
    return session.client
