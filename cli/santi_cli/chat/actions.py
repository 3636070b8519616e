"""The requests behind the chat's input: sends, stops and slash commands. All of them block."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress

from santi_cli.chat.calls import format_call_title
from santi_cli.chat.questions import Answer, Question
from santi_cli.chat.slash_syntax import format_help
from santi_cli.chat.status_line import compute_context_share, fetch_strand, sum_tree_usage
from santi_cli.chat.strand_feed import fetch_latest_entries
from santi_cli.children import fetch_descendants, format_age, format_tree_lines
from santi_cli.entry_format import Json, format_message, truncate_output
from santi_cli.inputs import MAX_INPUT_BYTES
from santi_cli.polling import NO_TIMEOUT, wait_for_state_change
from santi_cli.sending import read_attachment_part
from santi_cli.usage_format import format_cache_hit_rate, format_cost
from santi_cli.watch import UNSETTLED_STATES
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, CommandError, InvalidInputError, build_path

_MAX_FETCHED_ITEMS = 1000
_MAX_SHOWN_JOBS = 20
_MAX_CONFIRMED_CALL_CHARS = 60
_SUMMARY_REQUEST = (
    "Summarise this conversation for yourself: the summary will replace it in your context. Keep "
    "facts, paths, decisions and open tasks. Call no tools. Begin your reply with <summary> and "
    "end it with </summary>."
)
# The closing tag shows that the reply was not cut short.
_SUMMARY_PATTERN = re.compile(r"^\s*<summary>\s*(\S.*)</summary>", re.DOTALL | re.MULTILINE)


class ChatActions:
    """Call the methods serially, so that each acts on the strand that the previous one left.

    `switch_strand` receives the new strand and a notice when a command changes the strand.
    """

    def __init__(
        self, client: Client, strand_id: str, switch_strand: Callable[[Json, str], None]
    ) -> None:
        self.strand_id = strand_id
        self.attachments: tuple[tuple[str, Json], ...] = ()  # File names and content parts.
        self.profile_names: list[str] = []
        self.is_awaiting_summary = False  # `stop_turn` may be called concurrently meanwhile.
        self._client = client
        self._switch_strand = switch_strand

    def run_command(self, name: str, argument: str) -> str | None:
        """Return the text to show."""
        handlers: dict[str, Callable[[], str | None]] = {
            "help": format_help,
            "new": self._start_strand,
            "model": lambda: self._set_model(argument) if argument else self._list_models(),
            "cost": self._report_cost,
            "compact": lambda: self._compact_context(argument),
            "fork": self._fork_strand,
            "jobs": self._list_jobs,
            "agents": self._list_agents,
            "attach": lambda: self._attach_file(argument),
        }
        return handlers[name]()

    def send_message(self, text: str) -> str | None:
        """Send `text` with the attachments, which a failure keeps. Return a warning, if any."""
        content = [{"type": "text", "text": text}] if text.strip() else []
        content += (part for _, part in self.attachments)
        receipt = self._post("send", {"content": content})["receipt"]
        self.attachments = ()
        return receipt["warning"]["message"] if receipt.get("warning") else None

    def stop_turn(self) -> None:
        try:
            self._post("stop")
        except CommandError as error:
            raise CommandError(f"Not stopped. {error}") from None

    def post_answer(self, question: Question, answer: Answer) -> str:
        """Unlike the other methods, this may be called concurrently."""
        if answer.action:
            self._client.post(build_path("effects", question.effect_id, answer.action), answer.body)
        title = escape_single_line(format_call_title(question.call))
        title = truncate_output(title, max_line_chars=_MAX_CONFIRMED_CALL_CHARS)
        return f"{answer.confirmation}: {title}"

    def discard_attachments(self) -> None:
        self.attachments = ()

    def fetch_profiles(self) -> dict[str, str]:
        """Return the model of each provider profile, by profile name."""
        profiles: dict[str, str] = self._client.get("/status")["models"]
        self.profile_names = list(profiles)
        return profiles

    def _post(self, action: str, body: Json | None = None) -> Json:
        response: Json = self._client.post(build_path("strands", self.strand_id, action), body)
        return response

    def _fetch_strand(self) -> Json:
        return fetch_strand(self._client, self.strand_id)

    def _fetch_budget(self) -> Json:
        report: Json = self._client.get(build_path("strands", self.strand_id, "budget"))
        return report

    def _start_strand(self) -> None:
        previous = self._fetch_strand()
        body = {name: previous[name] for name in ("soul", "directory")}
        strand = self._client.post("/strands", body)["strand"]
        settings = {name: previous[name] for name in ("provider", "approvals")}
        self._client.request_json("PATCH", build_path("strands", strand["id"]), settings)
        self._replace_strand(previous, strand)

    def _fork_strand(self) -> None:
        self._replace_strand(self._fetch_strand(), self._post("fork")["strand"])

    def _replace_strand(self, previous: Json, strand: Json) -> None:
        self.strand_id = strand["id"]
        state = " Its turn continues." if previous["turn"] else ""
        self._switch_strand(strand, f"Return with `santi chat {previous['id']}`.{state}")

    def _list_models(self) -> str:
        current_name = None
        with suppress(CommandError):  # The list is most needed when the profile is unusable.
            current_name = self._fetch_budget()["provider"]
        lines = [
            f"{'*' if name == current_name else ' '} {name}  {model}"
            for name, model in self.fetch_profiles().items()
        ]
        return "\n".join([*lines, "Change it with /model PROFILE, or /model default."])

    def _set_model(self, name: str) -> str:
        body = {"provider": None if name == "default" else name}
        self._client.request_json("PATCH", build_path("strands", self.strand_id), body)
        return f"The next request uses {self._fetch_budget()['provider']}."

    def _report_cost(self) -> str:
        strand, report = self._fetch_strand(), self._fetch_budget()
        lines = [_format_usage("This strand", strand["usage"])]
        if strand["descendant_usage"]["input"]:
            lines.append(_format_usage("Sub-agents", strand["descendant_usage"]))
            lines.append(_format_usage("Total", sum_tree_usage(strand)))
        lines.append(
            f"Context: {compute_context_share(report):.0%}\n"
            f"  about {report['used_tokens']:,} of {report['budget']['window_tokens']:,} tokens"
        )
        return "\n".join(lines)

    def _compact_context(self, focus: str) -> str:
        """The summary is an ordinary turn, so it is billed, capped and stopped like any other."""
        strand = self._fetch_strand()
        if strand["turn"] or strand["pending"] or strand["paused"]:
            raise CommandError("/compact needs an idle strand. Wait, or stop the turn with Ctrl-C.")
        if not strand["seen"]:
            return "There is nothing to compact yet."
        text = f"{_SUMMARY_REQUEST} Focus: {focus}" if focus else _SUMMARY_REQUEST
        sent = self._post("send", {"content": [{"type": "text", "text": text}]})
        self.is_awaiting_summary = True
        try:
            path = build_path("receipts", sent["receipt"]["inbox"])
            reply = wait_for_state_change(self._client, path, UNSETTLED_STATES, NO_TIMEOUT)["reply"]
        finally:
            self.is_awaiting_summary = False
        reply_seqs = [
            entry["seq"]
            for entry in fetch_latest_entries(self._client, self.strand_id)
            if "message" in entry and format_message(entry["message"]) == reply
        ]
        if not (reply_seqs and (match := _SUMMARY_PATTERN.search(reply))):
            raise CommandError("Not compacted: the model wrote no complete summary.")
        result = self._post("compact", {"from": 1, "to": reply_seqs[-1], "summary": match[1]})
        return f"Compacted the context to {result['ratio']:.0%} of its size."

    def _list_jobs(self) -> str:
        strand = self._fetch_strand()
        descendants, _ = fetch_descendants(self._client, strand, _MAX_FETCHED_ITEMS)
        strand_ids = {each["id"] for each in (strand, *descendants)}
        jobs, has_more = self._client.fetch_items("/jobs", _MAX_FETCHED_ITEMS, all="true")
        jobs = [job for job in jobs if job["origin"]["strand"] in strand_ids]
        jobs.sort(key=lambda job: job["finished"] is not None)
        lines = [_format_job(job) for job in jobs[:_MAX_SHOWN_JOBS]]
        if has_more or len(jobs) > _MAX_SHOWN_JOBS:
            lines.append("For older jobs, see `santi job list`.")
        return "\n".join(lines) or "This strand has no jobs."

    def _list_agents(self) -> str:
        strand = self._fetch_strand()
        descendants, has_more = fetch_descendants(self._client, strand, _MAX_FETCHED_ITEMS)
        if not descendants:
            return "This strand has no sub-agents."
        footer = "For the rest, see `santi strand tree`." if has_more else ""
        return ("".join(format_tree_lines(strand)) + footer).rstrip()

    def _attach_file(self, argument: str) -> None:
        path = _resolve_file_path(argument)
        try:
            with open(path, "rb") as file:
                part = read_attachment_part(file)
        except OSError as error:
            raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
        attachments = (*self.attachments, (os.path.basename(path), part))
        if sum(len(each["data_base64"]) for _, each in attachments) >= MAX_INPUT_BYTES:
            raise InvalidInputError(
                f"With {path}, the attachments exceed 12 MiB. Use `santi object put` instead."
            )
        self.attachments = attachments


def _resolve_file_path(argument: str) -> str:
    """`argument` is a literal path, or one quoted as a terminal does for a dropped file."""
    candidates = [argument]
    with suppress(ValueError):
        if len(words := shlex.split(argument)) == 1:
            candidates += words
    for path in map(os.path.expanduser, candidates):
        if os.path.isfile(path):
            return path
    raise InvalidInputError(f"{argument} is not a regular file. Give the path of one file.")


def _format_usage(label: str, usage: Json) -> str:
    cached = f" ({rate} cached)" if (rate := format_cache_hit_rate(usage)) else ""
    cost = format_cost(usage) or "$0"
    return f"{label}: {cost}\n  {usage['input']:,} in{cached}, {usage['output']:,} out"


def _format_job(job: Json) -> str:
    state = job["state"] + (f" (exit {job['exit_code']})" if job["exit_code"] else "")
    return f"{escape_single_line(job['description'])} · {state} · {format_age(job)}\n  {job['id']}"
