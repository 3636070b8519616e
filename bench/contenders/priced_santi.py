"""santi with a model that genai-prices lists. A proxy on loopback serves it from the mock."""

import asyncio
import ssl
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from bench.contenders.santi import CONFIG, Santi

_HOST = "api.openai.com"  # Prices are looked up by host. No connection is made to it.
_CREATE_CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out certificate.pem "
    f"-subj /CN={_HOST} -addext subjectAltName=DNS:{_HOST} "
    "-addext keyUsage=critical,digitalSignature,keyCertSign"
)


class PricedSanti(Santi):
    config = CONFIG.replace("{url}", f"https://{_HOST}/v1").replace(
        'model = "bench"', 'model = "gpt-4o"'
    )

    async def start_processes(self) -> None:
        self._tls_context = _create_tls_context(self.directory)
        self._proxy = await asyncio.start_server(self._serve_tunnel, "127.0.0.1", 0)
        await super().start_processes()

    async def __aexit__(self, *_: object) -> None:
        self.kill()
        self._proxy.close()
        await self._proxy.wait_closed()

    def build_environment(self) -> dict[str, str]:
        return super().build_environment() | {
            "HTTPS_PROXY": f"http://127.0.0.1:{self._proxy.sockets[0].getsockname()[1]}",
            "SSL_CERT_FILE": str(self.directory / "trusted.pem"),
        }

    async def _serve_tunnel(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Accept a CONNECT request, terminate TLS, and relay to the mock model."""
        model_port = urlsplit(self.model_url).port
        with closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(self._tls_context)
            model_reader, model_writer = await asyncio.open_connection("127.0.0.1", model_port)
            await asyncio.gather(_relay(reader, model_writer), _relay(model_reader, writer))


def _create_tls_context(directory: Path) -> ssl.SSLContext:
    """Also write trusted.pem. It includes the system's CAs, so that their memory is counted."""
    subprocess.run(_CREATE_CERTIFICATE.split(), cwd=directory, check=True, capture_output=True)
    certificate = directory / "certificate.pem"
    paths = filter(None, [ssl.get_default_verify_paths().cafile, certificate])
    (directory / "trusted.pem").write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, directory / "key.pem")
    return context


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
