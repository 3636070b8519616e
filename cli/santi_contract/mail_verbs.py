"""Every mail verb, declared once. The command line, the routes and the tools derive from this.

Each verb is implemented by its handler in `santi.mail.handlers`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

MAX_NUMBER = 2**53
Rows = list[dict[str, Any]] | str  # An empty list is represented by a message string.


class Param(NamedTuple):
    """A verb parameter. `name` is its JSON key. A `bool` flag inverts `default`."""

    name: str
    flag: str | None  # Without dashes it is positional; with None it comes only from `variables`.
    help: str = ""
    type: type = str
    default: Any = None
    required: bool = False
    choices: tuple[str, ...] = ()
    minimum: int = 0
    variables: tuple[str, ...] = ()  # Environment variables to read when the flag is absent.
    is_caller_address: bool = (
        False  # The caller's address. A strand's tools may pass only their own.
    )
    operator_only: bool = False


class Verb(NamedTuple):
    name: str
    summary: str
    params: Sequence[Param]
    response_fields: Mapping[
        str, Any
    ]  # The verb-specific envelope fields, in order, with their types.
    # `anywhere`: on either side of the verb, or from the environment. `leading`: the same, but
    # not after the verb. `named`: only after the verb, and never from the environment.
    project: Literal["anywhere", "leading", "named"] = "anywhere"
    address_param: str | None = None  # The parameter that `context.address` repeats.
    tool: bool = True

    @property
    def command(self) -> str:
        return self.name.replace("notify_", "watcher ")

    def find_param(self, name: str) -> Param | None:
        return next((param for param in self.params if param.name == name), None)


def _build_caller_param(
    name: str, flag: str, *, required: bool = True, from_environment: bool = True
) -> Param:
    variables = ("SANDESH_ADDRESS", "WF_TRACK") if from_environment else ()
    return Param(
        name,
        flag,
        "Your own address",
        required=required,
        variables=variables,
        is_caller_address=True,
    )


def _build_fields_param(columns: str) -> Param:
    """Build --fields from space-separated `columns`. Those prefixed with `*` are the default."""
    names = tuple(name.lstrip("*") for name in columns.split())
    default = tuple(name[1:] for name in columns.split() if name.startswith("*"))
    return Param("fields", "--fields", "The columns to show", list, default, choices=names)


def _build_paging_params(limit: int) -> tuple[Param, Param]:
    return (
        Param("limit", "--limit", "The maximum number of rows", int, limit, minimum=1),
        Param("offset", "--offset", "The rows to skip", int, 0),
    )


def _build_flag_param(name: str, help: str, *, operator_only: bool = False) -> Param:
    flag = "--" + name.replace("_", "-")
    return Param(name, flag, help, bool, False, operator_only=operator_only)


_SCOPE = Param("project_id", "--project", "The project", variables=("SANDESH_PROJECT",))
_PROJECT = _SCOPE._replace(required=True)
_NAMED_PROJECT = _PROJECT._replace(variables=())
_TURN = Param(
    "turn", None, "The turn that is acting", variables=("SANTI_TURN_ID",), operator_only=True
)
_ADDRESS = Param("address", "--address", "'Mainline - P' or 'Track N - P'", required=True)
_ADMIN = Param("by", "--by", "The admin's name", required=True)
_BODY = Param("body", "--body", "The text")
_FULL = _build_flag_param("full", "Do not truncate bodies at 500 characters")
_DRY_RUN = _build_flag_param("dry_run", "Report the result without applying it")
_FORCE = _build_flag_param("force", "No effect: watchers always stop immediately")
_CROSS_PROJECT = _build_flag_param("cross_project", "Sending to other projects")._replace(
    required=True
)
_SENDER_PROJECT = Param("sender_project", "--from-project", "Only from this project")
_FILTERS = (
    Param("sender", "--from", "Only from this address"),
    _SENDER_PROJECT,
    Param("kind", "--kind", "Only of this kind"),
    Param("since", "--since", "UTC, YYYY-MM-DD or YYYY-MM-DD HH:MM:SS"),
    Param("until", "--until", "As since, inclusive"),
    Param("subject_like", "--subject", "Only with this in the subject"),
)
_WATCHED = Param("address", "ADDRESS", "The watched address", is_caller_address=True)
_WATCHER_SCOPE = _SCOPE._replace(name="project")
_WATCHER_FIELDS = _build_fields_param("*address project strand *running *last_exit error put_off")

_BODIES = dict[str, str]
_MEMBERSHIP = {"address": str, "project": str, "kind": str | None, "result": str}
_SENT = {"id": int, "to": str, "cc": str, "kind": str | None, "subject": str, "delivered": int}
_GRANT = {"project": str, "cross_project": bool}
_TRANSITION = {"dry_run": bool, "project": str, "state": str, "evicted": list[str], "result": str}
_STEPS = {"steps": list[dict[str, str]]}

# fmt: off
_VERBS = (
    Verb("status", "Show your address, whether it is watched, and your unread count",
         (_PROJECT,
          _build_caller_param("address", "--address")._replace(variables=("SANDESH_ADDRESS",))),
         {"bin": str, "description": str, "project": str, "address": str, "listening": bool,
          "unread": int, "watcher": str}),
    Verb("setup", "Create a mail project, unless it exists",
         (_PROJECT,),
         {"project": str, "store": str}),
    Verb("projects", "List the projects",
         (_SCOPE, _build_flag_param("all", "Include tombstoned ones")),
         {"projects": Rows}, tool=False),
    Verb("register", "Add an address to the address book",
         (_PROJECT, _ADDRESS, Param("kind", "--kind", choices=("mainline", "track")),
          Param("name", "--name", "A name for people")),
         _MEMBERSHIP, address_param="address"),
    Verb("unregister", "Remove your address, or as Mainline any. Its mail stays",
         (_PROJECT, _ADDRESS, _build_caller_param("requester", "--as"), _TURN),
         _MEMBERSHIP, address_param="requester"),
    Verb("addressbook", "List the project's addresses",
         (_PROJECT, _build_fields_param("*address kind status *listening registered name")),
         {"participants": Rows, "listening": str}),
    Verb("send", "Send mail. `to` wakes its recipients, `cc` does not",
         (_PROJECT, _build_caller_param("from", "--from"),
          Param("to", "--to", "Addresses, or all-tracks for everyone", list, ()),
          Param("cc", "--cc", "Addresses", list, ()),
          Param("subject", "--subject", required=True),
          Param("kind", "--kind", choices=("request", "directive", "fyi")), _BODY, _TURN),
         _SENT, address_param="from"),
    Verb("reply", "Answer a message's sender",
         (_PROJECT, _build_caller_param("from", "--from"),
          Param("parent_id", "--to-msg", "The message to answer", int, required=True),
          Param("subject", "--subject", "Default: Re: and the parent's"), _BODY,
          _build_flag_param("all", "Copy its other recipients"), _TURN),
         {**_SENT, "re": int}, address_param="from"),
    Verb("inbox", "List your mail, oldest first, without marking it read",
         (_PROJECT, _build_caller_param("recipient", "--to"),
          Param("unread_only", "--all", "Whether to leave out mail that was read", bool, True),
          *_FILTERS,
          _build_fields_param("*id *from to cc kind *subject created re *unread role"),
          *_build_paging_params(50),
          _build_flag_param("with_body", "Add the bodies"), _FULL),
         {"messages": Rows, "unread": str, "bodies": _BODIES}, address_param="recipient"),
    Verb("fetch", "Read your unread mail, and mark it read",
         (_PROJECT, _build_caller_param("recipient", "--to"),
          Param("mark", "--peek", "Whether to mark it read", bool, True), *_FILTERS, _FULL, _TURN),
         {"messages": Rows, "bodies": _BODIES, "marked_read": int}, address_param="recipient"),
    Verb("thread", "Show the chain that leads to a message, with the bodies you may see",
         (_PROJECT, Param("msg_id", "--id", "The message", int, required=True),
          _build_caller_param("requester", "--as", required=False),
          _build_fields_param("*id *from to cc kind *subject created re"), _FULL,
          _build_flag_param("replies", "Add the replies below it"),
          _build_flag_param("all_bodies", "Show every body, whoever it is for",
          operator_only=True)),
         {"chain": Rows, "bodies": _BODIES, "incomplete": bool, "withheld": int}),
    Verb("threads", "List the project's threads by their latest message, newest first",
         (_PROJECT,
          _build_fields_param("*id *from to cc kind *subject created updated *replies"),
          *_build_paging_params(50)),
         {"threads": Rows, "more": bool}, tool=False),
    Verb("sent", "List what you sent, oldest first, with who has read it and who has replied",
         (_PROJECT, _build_caller_param("from", "--from"),
          _build_fields_param("*id *to cc kind *subject created re *read_by *replied_by"),
          *_build_paging_params(50)),
         {"messages": Rows, "more": bool}, address_param="from", tool=False),
    Verb("search", "Search the mail you received, best match first",
         (_SCOPE._replace(operator_only=True),
          Param("query", "QUERY", 'Words, "a phrase", pre*, OR, NOT, subject:word', required=True),
          _build_caller_param("recipient", "--to", from_environment=False), _SENDER_PROJECT,
          _build_fields_param("*id *from *subject kind created role *snippet"),
          *_build_paging_params(20)),
         {"hits": Rows, "total": int, "limit": int, "offset": int}, project="leading"),
    Verb("notify", "Wait until the address has unread `to` mail",
         (_PROJECT, _build_caller_param("recipient", "--to", from_environment=False),
          Param("timeout_seconds", "--timeout", "Seconds to wait", float, 14_400)),
         {"exit": int, "address": str, "project": str, "unread": list[int]},
         address_param="recipient", tool=False),
    Verb("notify_start", "Start a strand's watcher, so that `to` mail wakes it",
         (_WATCHER_SCOPE, _WATCHED, _WATCHER_FIELDS,
          Param("strand", "--strand", "The strand", required=True, variables=("SANTI_STRAND_ID",),
                operator_only=True)),
         {"already": bool, "exit": int, "watchers": Rows}),
    Verb("notify_status", "List strands' watchers",
         (_WATCHER_SCOPE, _WATCHER_FIELDS),
         {"watchers": Rows}),
    Verb("notify_stop", "Stop a strand's watcher, or all of a project's",
         (_WATCHER_SCOPE, _WATCHED, _WATCHER_FIELDS),
         {"stopped": int, "watchers": Rows}),
    Verb("notify_resume", "Deliver the wakes that a loop limit has deferred",
         (_WATCHER_SCOPE, _WATCHED, _WATCHER_FIELDS),
         {"resumed": int, "watchers": Rows}, tool=False),
    Verb("grant", "As admin, let a project send to other projects",
         (_NAMED_PROJECT, _CROSS_PROJECT, _ADMIN),
         _GRANT, project="named", tool=False),
    Verb("revoke", "As admin, revoke a project's cross-project grant",
         (_NAMED_PROJECT, _CROSS_PROJECT, _ADMIN),
         _GRANT, project="named", tool=False),
    Verb("archive", "As its Mainline, make a project read-only and end its watchers",
         (_NAMED_PROJECT, _build_caller_param("by", "--by", from_environment=False),
          _DRY_RUN, _FORCE),
         _TRANSITION, project="named"),
    Verb("unarchive", "As its Mainline, make an archived project active again",
         (_NAMED_PROJECT, _build_caller_param("by", "--by", from_environment=False), _DRY_RUN),
         _TRANSITION, project="named"),
    Verb("tombstone", "As admin, permanently erase an archived project",
         (_NAMED_PROJECT, _ADMIN, _build_flag_param("yes", "Confirm"), _DRY_RUN, _FORCE),
         {**_TRANSITION, "messages": int, "bodies": int, "cross_project": int},
         project="named", tool=False),
    Verb("init", "Name the admin, once",
         (_SCOPE, Param("admin", "--admin", "The admin's name", variables=("SANDESH_ADMIN",)),
          _build_flag_param("yes", "No effect: there is no prompt"),
          _build_flag_param("check", "Only report whether there is an admin")),
         _STEPS, project="leading", tool=False),
    Verb("reindex", "Rebuild mail's search index",
         (_SCOPE,),
         _STEPS, project="leading", tool=False),
)
# fmt: on

VERBS = {verb.name: verb for verb in _VERBS}
