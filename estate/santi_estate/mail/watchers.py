"""Starting and stopping watchers. A watcher is a strand's stored subscription to its address."""

from collections.abc import Callable, Container

from msgspec import Struct

from santi_estate.errors import SantiError
from santi_estate.mail import members, projects, wake
from santi_estate.mail.members import (
    ADDRESS,
    AUTOSTART,
    MEMBERS,
    PENDING_AUTOSTARTS,
    PROJECT,
    PROJECT_WATCHERS,
    SOUL_SUBSCRIBERS,
    WATCHERS,
    Member,
)
from santi_estate.records import environment, strands, timeline
from santi_estate.storage.table import Txn, join_key

# Why a watcher is not running, in the exit codes of `notify`.
EXIT_REJECTED, EXIT_EVICTED, EXIT_ADDRESS_LOST, EXIT_ADDRESS_IN_USE = 1, 3, 4, 5


class WatcherStarted(Struct):
    address: str


class WatcherEvicted(Struct):
    """Signal: any watcher of `address` must stop."""

    address: str
    reason: str


class Watchers:
    """`external_addresses` contains the addresses that `notify` long polls are watching."""

    def __init__(
        self, get_limits: Callable[[], wake.WakeLimits], external_addresses: Container[str]
    ) -> None:
        self.get_limits = get_limits
        self._external_addresses = external_addresses

    def is_watched(self, txn: Txn, address: str) -> bool:
        return address in self._external_addresses or WATCHERS.get(txn, address) is not None

    def start_watcher(self, txn: Txn, member: Member, strand: strands.Strand) -> None:
        """On failure, set `member.exit` and `member.error`. The caller saves `member`."""
        try:
            projects.require_registered(txn, member.address, member.project)
        except SantiError as error:
            member.exit, member.error = EXIT_REJECTED, error.message
        else:
            if self.is_watched(txn, member.address):
                member.exit = EXIT_ADDRESS_IN_USE
                member.error = f"{member.address} has another watcher. Stop that one first."
            else:
                self._acquire_address(txn, member, strand)
        if projects.parse_project_id(member.address) == member.project:
            member.listed = True
            PROJECT_WATCHERS.put(txn, join_key(member.project, member.strand), None)

    def sync_member(self, txn: Txn, strand: strands.Strand) -> Member:
        """Create or update the member from `strand`'s declared variables. The caller saves it."""
        project, address = members.get_identity(txn, strand)
        member = MEMBERS.get(txn, strand.id) or Member(strand=strand.id, soul=strand.soul)
        if (member.project, member.address) != (project, address):
            if member.running:
                _stop_with_notice(
                    txn, member, EXIT_ADDRESS_LOST, "the strand's mail identity changed"
                )
                strand = strands.STRANDS.require(txn, strand.id)
            members.remove_watcher(txn, member)
            member = Member(
                strand=strand.id,
                soul=strand.soul,
                project=project,
                address=address,
                turn=member.turn,
                hops=member.hops,
                notices=member.notices,
            )
        # A fork or a child automatically watches only an address that is declared for itself.
        inherited = bool(strand.parent or strand.owner) and not environment.DECLARATIONS.has(
            txn, join_key(strand.id, ADDRESS)
        )
        is_address_valid = projects.parse_project_id(address) == project
        is_requested = (
            environment.get_declared_variables(txn, strand.soul, strand.id).get(AUTOSTART) == "1"
        )
        autostart = is_requested and not inherited and bool(project and address)
        if autostart != member.autostart:
            member.autostart = autostart
            members.set_autostart_pending(
                txn, member, autostart and is_address_valid and not member.running
            )
        if member.owed or (autostart and not is_address_valid):
            self.start_watcher(txn, member, strand)
        return member

    def _acquire_address(self, txn: Txn, member: Member, strand: strands.Strand) -> None:
        members.set_autostart_pending(txn, member, False)
        member.running, member.exit, member.error = True, None, None
        WATCHERS.put(txn, member.address, member.strand)
        SOUL_SUBSCRIBERS.put(txn, join_key(member.soul, member.strand), None)
        txn.emit(WatcherStarted(member.address))
        wake.wake_if_unreported(self.get_limits(), txn, member, strand)

    def apply_declaration(self, txn: Txn, scope: str, owner: str, name: str) -> None:
        """Update the members that a change to the variable `name` affects."""
        if name not in (PROJECT, ADDRESS, AUTOSTART):
            return
        if scope == "strand":
            SOUL_SUBSCRIBERS.put(
                txn, join_key(strands.STRANDS.require(txn, owner).soul, owner), None
            )
            affected = [owner]
        else:
            affected = [strand_id for strand_id, _ in SOUL_SUBSCRIBERS.scan(txn, owner)]
        for strand_id in affected:
            members.save_member(txn, self.sync_member(txn, strands.STRANDS.require(txn, strand_id)))

    def start_pending_watcher(self, txn: Txn, address: str) -> None:
        """Start the first watcher that was waiting for `address` to be registered."""
        for strand_id, _ in list(PENDING_AUTOSTARTS.scan(txn, address)):
            # The soul's declarations may have changed since this autostart became pending.
            members.save_member(txn, self.sync_member(txn, strands.STRANDS.require(txn, strand_id)))
            if self.is_watched(txn, address):
                return

    def refresh_member(self, txn: Txn, strand_id: str, soul_id: str) -> Member | None:
        """The strand's up-to-date member, which the caller saves, or None if it uses no mail."""
        member = MEMBERS.get(txn, strand_id)
        if member is None and not environment.DECLARATIONS.has(txn, join_key(soul_id, PROJECT)):
            return None
        # `apply_declaration` keeps the member of a running watcher up to date.
        if member and member.running:
            return member
        return self.sync_member(txn, strands.STRANDS.require(txn, strand_id))


def stop_watcher(txn: Txn, member: Member) -> None:
    """A requested stop. The caller saves `member`."""
    wake.withdraw_wake(txn, member)
    members.release_address(txn, member)
    member.exit = member.error = None


def evict_watcher(txn: Txn, address: str, reason: str, requester_id: str | None) -> None:
    """Stop any watcher of `address`. `requester_id` is the strand that asked, if any."""
    txn.emit(WatcherEvicted(address, reason))
    if member := members.get_watcher(txn, address):
        if requester_id == member.strand:
            stop_watcher(txn, member)
        else:
            _stop_with_notice(txn, member, EXIT_EVICTED, reason)
        members.save_member(txn, member)


def set_project_state(txn: Txn, project: projects.Project, state: projects.State) -> None:
    """The caller has validated `state`. Only an active project keeps its watchers."""
    project.state = state
    projects.PROJECTS.put(txn, project.id, project)
    if state != "active":
        for participant in projects.list_participants(txn, project.id):
            evict_watcher(txn, participant.address, f"project {project.id} was {state}", None)


def record_turn_end(
    txn: Txn, strand_id: str, turn_id: str, is_completed: bool, postponed_ids: list[str]
) -> None:
    """Record which mail the ended turn has seen, and append the notices deferred during it."""
    if member := MEMBERS.get(txn, strand_id):
        wake.record_turn_outcome(txn, member, turn_id, is_completed, postponed_ids)
        if member.notices:
            _flush_notices(txn, member, strands.STRANDS.require(txn, strand_id), turn_id)
        members.save_member(txn, member)


def _stop_with_notice(txn: Txn, member: Member, exit_code: int, reason: str) -> None:
    """An unrequested stop: the strand gets a notice, but is not woken."""
    stop_watcher(txn, member)
    member.exit, member.error = exit_code, reason
    member.notices.append(
        f"The mail watcher for {member.address} stopped (exit {exit_code}): {reason}. "
        "Mail will not wake you until you call sandesh_notify_start."
    )
    strand = strands.STRANDS.require(txn, member.strand)
    if strand.turn is None:
        _flush_notices(txn, member, strand, member.turn or "")


def _flush_notices(txn: Txn, member: Member, strand: strands.Strand, turn: str) -> None:
    for text in member.notices:
        timeline.append_notice(txn, strand, turn, text)
    member.notices = []
    strand.seen = strand.next - 1
    strands.touch_strand(txn, strand)
