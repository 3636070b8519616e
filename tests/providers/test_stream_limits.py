from unittest.mock import Mock

import httpx2
import pytest

from santi.providers import transport
from santi.providers.protocol import ProviderError, Trouble


@pytest.mark.parametrize(
    ("limit", "chunk", "expected"),
    [
        ("MAX_EVENT_BYTES", b"x", Trouble.TRANSIENT),
        ("MAX_EVENT_BYTES", b"data\n", Trouble.TRANSIENT),
        ("MAX_STREAM_BYTES", b"data\n\n", Trouble.REJECTED),
    ],
)
async def test_size_is_bounded(monkeypatch, limit, chunk, expected):
    async def generate_chunks():
        for _ in range(101):
            yield chunk

    monkeypatch.setattr(transport, limit, 100)
    response = httpx2.Response(200, content=generate_chunks())
    with pytest.raises(ProviderError, match="more than 100 bytes") as raised:
        await transport._read_events(response, Mock(linger_seconds=None), Mock())
    assert raised.value.trouble is expected
