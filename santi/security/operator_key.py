"""The running server's operator key, and the connections that it has authenticated."""

import hmac
import socket
from contextlib import suppress
from weakref import WeakSet

import trio

from santi.security.secrets import Secrets
from santi_estate.integrity import custody
from santi_estate.integrity.committer import Estate


class OperatorKey:
    def __init__(self, estate: Estate, sudo: str, secrets: Secrets) -> None:
        self._estate, self._sudo, self._secrets = estate, sudo, secrets
        self._connections: WeakSet[trio.socket.SocketType] = WeakSet()
        self._load_key()

    def authenticate_connection(self, token: str, connection: trio.socket.SocketType) -> bool:
        """Return whether `token` is the key. If so, a rotation will close `connection`."""
        is_valid = hmac.compare_digest(token.encode(), self.value.encode())
        if is_valid:
            self._connections.add(connection)
        return is_valid

    async def rotate_key(self, requester: trio.socket.SocketType) -> None:
        """Store a new key, and close the old key's connections other than `requester`."""
        # Shielded, or a disconnect could leave the stored key different from the accepted one.
        with trio.CancelScope(shield=True):
            await self._estate.commit(custody.rotate_operator_key)
        self._load_key()
        for connection in self._connections:
            if connection is not requester:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _load_key(self) -> None:
        salt = self._estate.store.read_genesis().operator_key_salt
        self.value = custody.derive_operator_key(self._sudo, salt)
        self._secrets.add(self.value)
