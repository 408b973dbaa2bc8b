"""Granting and revoking API tokens."""

import secrets
from dataclasses import asdict

from sqlalchemy import Connection, delete, insert, select

from cellsched.cellstate.access import Identity, digest
from cellsched.cellstate.errors import InputError, NotFoundError
from cellsched.cellstate.store.tables import token
from cellsched.transactions.actions import record_direct

SECRET_CHARACTERS_MIN = 32


def create(
    connection: Connection, identity: Identity, secret: str | None = None, replace: bool = False
) -> str:
    """Returns the secret, which cannot be read back later."""
    secret = f"cs_{secrets.token_urlsafe(32)}" if secret is None else secret
    if len(secret) < SECRET_CHARACTERS_MIN:
        raise InputError(
            f"A token needs at least {SECRET_CHARACTERS_MIN} characters. "
            "Make one with `openssl rand -hex 32`."
        )
    named = token.c.name == identity.name
    if replace:
        connection.execute(delete(token).where(named))
    if other := connection.scalar(
        select(token.c.name).where(named | (token.c.digest == digest(secret)))
    ):
        raise InputError(f'Token "{other}" has that name or secret. Change it, or use --replace.')
    connection.execute(insert(token).values(digest=digest(secret), **asdict(identity)))
    record_direct(connection, identity.team, "token_create", f"{identity.name} ({identity.role})")
    return secret


def revoke(connection: Connection, name: str) -> None:
    team = connection.scalar(delete(token).where(token.c.name == name).returning(token.c.team))
    if team is None:
        raise NotFoundError(f'There is no token "{name}". See `cellsched token list`.')
    record_direct(connection, team, "token_revoke", name)
