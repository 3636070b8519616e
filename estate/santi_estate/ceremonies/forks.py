"""Forking a strand."""

from santi_estate.records import prompts, strands
from santi_estate.records.compacts import COMPACTS
from santi_estate.records.fork_shortcuts import add_shortcut
from santi_estate.storage.table import Txn, join_key


def fork_strand(
    txn: Txn, parent_id: str, fork_id: str, last_seq: int | None = None, label: str | None = None
) -> strands.Strand:
    """Create a strand that references its parent's timeline, in time independent of its length.

    `last_seq` must end a complete round. By default it is the last such position.
    """
    parent = strands.STRANDS.require(txn, parent_id)
    fork = strands.create_strand(txn, parent.soul, label, fork_id)
    last_seq = parent.seen if last_seq is None else last_seq
    fork.parent, fork.fork = parent.id, last_seq
    fork.seen, fork.next = last_seq, last_seq + 1
    fork.compacts = [
        each for each in parent.compacts if COMPACTS.require(txn, each).last_seq <= last_seq
    ]
    strands.set_directory(txn, fork, parent.directory)
    fork.provider, fork.approvals = parent.provider, parent.approvals
    strands.FORKS.put(txn, join_key(parent.id, fork.id), None)
    add_shortcut(txn, parent, fork)
    if last_seq == parent.seen:  # Otherwise the snapshot may depend on later notices.
        prompts.copy_snapshot(txn, parent.id, fork.id)
    strands.save_strand(txn, fork)
    return fork
