"""The end of a reply's id. It says which versions wrote the reply, so no reply has to be stored.

It is signed together with the tenant, so nobody can make one up or use another tenant's.
"""

import hmac
import secrets
from base64 import b32decode, b32encode
from collections.abc import Sequence

import msgspec

from adapter_commons.catalog.tallies import Cell

_NONCE_BYTES, _SIGNATURE_BYTES = 8, 10
_CELLS = msgspec.msgpack.Decoder(list[Cell])


class Receipts:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def write(self, cells: Sequence[Cell], tenant: str) -> str:
        """It has only small letters and digits."""
        content = secrets.token_bytes(_NONCE_BYTES) + msgspec.msgpack.encode(cells)
        return b32encode(self._signature(content, tenant) + content).decode().rstrip("=").lower()

    def read(self, id: str, tenant: str) -> tuple[str, list[Cell]] | None:
        """A key that no other reply has, and where the reply counts. None unless it is genuine."""
        receipt = id.rpartition("-")[2]
        try:
            signed = b32decode(receipt + "=" * (-len(receipt) % 8), casefold=True)
        except ValueError:
            return None
        signature, content = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(content, tenant)):
            return None
        return signature.hex(), _CELLS.decode(content[_NONCE_BYTES:])

    def _signature(self, content: bytes, tenant: str) -> bytes:
        signed = tenant.encode() + b"\0" + content
        return hmac.digest(self._secret, signed, "sha256")[:_SIGNATURE_BYTES]
