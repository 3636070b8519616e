"""Reading a response while many other streams are queued."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import trio

from santi.concurrency.pacing import WorkQueue, wait_for_budget
from santi.outbound.direct import DirectConnection
from santi.outbound.read_batching import ReadBatcher
from santi.providers.transport import DRAIN_SECONDS


async def test_queueing_delay_does_not_expire_the_drain_timeout(mock_clock, nursery):
    async def simulate_stream():
        await wait_for_budget(WorkQueue.STREAMS)
        mock_clock.jump(0.001)

    def send_headers(listener):
        provider = listener.accept()[0]
        provider.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n")
        return provider

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        accepted = executor.submit(send_headers, listener)
        request = httpx2.Request("GET", f"http://127.0.0.1:{listener.getsockname()[1]}")
        connection = DirectConnection(ReadBatcher())
        response = await connection.handle_async_request(request)
        with accepted.result() as provider:
            for _ in range(1000):
                nursery.start_soon(simulate_stream)
            provider.sendall(b"usage")
            body = None
            with trio.move_on_after(DRAIN_SECONDS):
                body = await response.aread()
        await connection.aclose()
    assert body == b"usage"
