"""Generate the large estate through the estate's ceremonies. Runs in santi's virtual environment.

python -m bench.large_estate HOME STRANDS

Each strand gets five turns, in round-robin order, so that the strands' records interleave as in
production. A turn is one ingested message and one reply, of 1,000 bytes each. For searches,
one message in ten has the word "common", one in two has "ubiquitous", and one has "rare".
"""

import hashlib
import sys
from pathlib import Path

from santi_estate.ceremonies import rounds
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store, hold_writer_lock
from santi_estate.records import turns, zones
from santi_estate.records.usage import Tokens
from santi_estate.storage.table import Txn

TURNS_PER_STRAND = 5
MESSAGE_BYTES = 1000
_TURNS_PER_COMMIT = 500


def main(home: str, strand_count: str) -> None:
    runtime = Path(home) / "runtime"
    runtime.mkdir(0o700, parents=True)
    custody.bootstrap_estate(runtime / "db", runtime / "sudo")
    with hold_writer_lock(runtime / "db"), Store(runtime / "db") as store:
        digest = hashlib.sha256(b"large-benchmark-token").hexdigest()
        zone = store.write(zones.register_zone, "large", "large:", digest)
        strand_numbers = range(int(strand_count))
        for round_number in range(TURNS_PER_STRAND):
            for start in strand_numbers[::_TURNS_PER_COMMIT]:
                store.write(
                    write_turns, zone, round_number, strand_numbers[start:][:_TURNS_PER_COMMIT]
                )


def write_turns(txn: Txn, zone: zones.Zone, round_number: int, numbers: range) -> None:
    for number in numbers:
        request = hashlib.md5(f"{number} {round_number}".encode()).hexdigest()
        words = "ubiquitous " + ("common " if round_number == 0 else "")
        words += "rare " if number == round_number == 0 else ""
        text = (words + f"{request} " * 32)[:MESSAGE_BYTES]
        item = zones.Ingest("soul_default", f"large:{number}", text, request)
        [receipt] = zones.ingest_items(txn, zone, [item])
        assert not isinstance(receipt, Exception)
        turn = turns.start_pending_turn(txn, receipt.strand, 10 * MESSAGE_BYTES)
        assert turn is not None
        reply = rounds.Reply(text[::-1], None, (), None, Tokens(250, 250))
        rounds.record_reply(txn, turn.id, reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
