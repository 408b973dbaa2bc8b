"""Browsers' sessions, and the one-time codes that begin them. Each stands for one token."""

from datetime import timedelta
from secrets import token_urlsafe

from cellsched.cellstate.access import digest
from cellsched.cellstate.store.database import Database

CODE_LIFETIME = timedelta(minutes=5)
SESSION_LIFETIME = timedelta(hours=12)

_INSERT = """
INSERT INTO browser_session (digest, is_code, token_digest, expires_at)
VALUES ($1, $2, $3, now() + $4)
"""
# A token that is made again with the same secret does not get the old one's sessions back.
_IS_CURRENT = """
digest = $1 AND expires_at > now() AND created_at >= (
    SELECT token.created_at FROM token WHERE token.digest = token_digest
)
"""


async def create_code(database: Database, token_digest: bytes) -> str:
    code = token_urlsafe(24)
    await database.execute(_INSERT, digest(code), True, token_digest, CODE_LIFETIME)
    return code


async def redeem_code(database: Database, code: str) -> bytes | None:
    """Its token's digest, the first time only."""
    query = f"DELETE FROM browser_session WHERE is_code AND {_IS_CURRENT} RETURNING token_digest"
    row = await database.fetchrow(query, digest(code))
    return row["token_digest"] if row else None


async def begin(database: Database, token_digest: bytes) -> str:
    session = token_urlsafe(32)
    await database.execute(_INSERT, digest(session), False, token_digest, SESSION_LIFETIME)
    return session


async def find(database: Database, session: str) -> bytes | None:
    """Its token's digest."""
    query = f"SELECT token_digest FROM browser_session WHERE NOT is_code AND {_IS_CURRENT}"
    row = await database.fetchrow(query, digest(session))
    return row["token_digest"] if row else None


async def end(database: Database, session: str) -> None:
    await database.execute("DELETE FROM browser_session WHERE digest = $1", digest(session))


async def prune(database: Database) -> None:
    await database.execute("DELETE FROM browser_session WHERE expires_at <= now()")
