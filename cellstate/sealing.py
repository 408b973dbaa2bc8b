"""Encrypts secrets for the database, with a key that only servers have."""

import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.settings import KEY_VARIABLE

_KEY_CHARACTERS_MIN = 32
_NONCE_BYTES = 12


class Seal:
    def __init__(self, key: str | None) -> None:
        if key and len(key) < _KEY_CHARACTERS_MIN:
            raise InputError(f"{KEY_VARIABLE} is too short. Make one with `openssl rand -hex 32`.")
        self._cipher = AESGCM(sha256(key.encode()).digest()) if key else None

    def close(self, team: str, name: str, value: str) -> bytes:
        """The result opens only under this team and name, so rows cannot be swapped."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._keyed().encrypt(nonce, value.encode(), f"{team}/{name}".encode())

    def open(self, team: str, name: str, sealed: bytes) -> str:
        nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return self._keyed().decrypt(nonce, rest, f"{team}/{name}".encode()).decode()
        except InvalidTag:
            raise CellError(
                f'Secret "{name}" was stored under another {KEY_VARIABLE}. '
                "Give the server that key, or set the secret again."
            ) from None

    def _keyed(self) -> AESGCM:
        if self._cipher is None:
            raise CellError(
                f"This server has no key for secrets. Start every server with the same "
                f"{KEY_VARIABLE}, made with `openssl rand -hex 32`."
            )
        return self._cipher
