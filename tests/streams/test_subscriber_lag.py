"""A subscriber on the server's own event loop, so that CPU load cannot make it lag."""

import pytest
import trio

from santi.boot import run_runtime
from santi.config.load import load_settings
from santi.http.server import listener as http
from santi.ops.bootstrap import bootstrap_home
from santi.runtime import Runtime
from santi_estate.integrity.store import Store
from santi_estate.records import strands
from santi_estate.values import TextPart
from tests.support.model import build_raw_reply
from tests.support.server import Server

DELTA_COUNT = 40_000


@pytest.fixture
async def running_server(tmp_path, model):
    settings = load_settings(Server(tmp_path, model).env)
    bootstrap_home(settings)
    with Store(settings.paths.database) as store, http.bind_socket(settings.listen) as listener:
        runtime = Runtime(settings, store, http.format_url(listener))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.estate.run)
            await nursery.start(run_runtime, runtime)
            await nursery.start(http.serve, runtime, listener, trio.sleep_forever)
            yield runtime, listener.getsockname()
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize("field", [b"content", b"reasoning"])
async def test_fast_subscriber_receives_every_delta_of_burst(running_server, model, field):
    runtime, address = running_server
    delta = b'data:{"choices":[{"delta":{"%b":"x"}}]}\n\n' % field
    last = b'data:{"choices":[{"delta":{"content":"."},"finish_reason":"stop"}]}\n\n'
    model.queue_replies(build_raw_reply(delta * DELTA_COUNT, last, b"data: [DONE]\n\n"))
    strand = (await runtime.estate.commit(strands.create_strand, "soul_default")).id

    async with await trio.open_tcp_stream(*address) as reader:
        request = f"GET /api/v1/strands/{strand}/events HTTP/1.0\r\nHost: localhost\r\n"
        # The server's own process is not admitted without a key.
        request += f"Authorization: Bearer {runtime.operator_key.value}\r\n\r\n"
        await reader.send_all(request.encode())
        received = bytearray()
        while b"event: open" not in received:
            received += await reader.receive_some()
        await runtime.turn_commands.send_message(strand, [TextPart("hi")], None, interrupt=False)
        while b"event: receipt" not in received[-4096:]:
            data = await reader.receive_some(1 << 20)
            assert data, "the subscriber was disconnected"
            received += data
    assert received.count(b'"text":"x"') == DELTA_COUNT
