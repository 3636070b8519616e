"""Estate metadata: the format version, the genesis record and counters."""

from typing import Any

from msgspec import Struct

from santi_estate.ids import Timestamp
from santi_estate.storage.table import Table, Txn, join_key

FORMAT = 3


class Genesis(Struct):
    format: int
    id: str
    custody_fingerprint: str
    created: Timestamp
    operator_key_salt: str = ""  # Empty until the first rotation.


GENESIS: Table[Genesis] = Table("genesis", Genesis)
GENESIS_KEY = "genesis"
COUNTERS: Table[int] = Table("counters", int)


def get_state_count(txn: Txn, table: Table[Any], state: str) -> int:
    """Return the number of records of `table` in `state`, from a counter instead of a scan."""
    return COUNTERS.get(txn, join_key(table.name, state)) or 0


def update_state_counts(
    txn: Txn, table: Table[Any], before: str | None, after: str | None, count: int = 1
) -> None:
    """Count a state change of `count` records. None means that they are not in `table`."""
    for state, change in ((before, -count), (after, count)):
        if state and before != after:
            COUNTERS.put(
                txn, join_key(table.name, state), get_state_count(txn, table, state) + change
            )
