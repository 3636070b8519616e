"""A server whose index build needs one search with a timeout for each strand."""

import sys

from tests.support.server import Server

_PROGRAM = """
import time, trio
from santi.ops.main import main
from santi.search import service, transcript_batches, transcripts

def write_slowly(db, batch, write_batch=transcript_batches.write_batch):
    time.sleep(0.55)
    write_batch(db, batch)

service.wait_until_idle = trio.sleep_forever
transcripts.BATCH_ROWS = 1
transcript_batches.write_batch = write_slowly
main()
"""


def create_slow_server(home):
    return Server(home, command=[sys.executable, "-c", _PROGRAM, "up"])
