"""What operators grant to teams."""

import json
from collections.abc import Mapping

from sqlalchemy import Connection, text

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.quotas import POOL
from cellsched.transactions.actions import record_direct

_SET_TEAM = text("SELECT set_team(:team, :weight, :granted, :revoked)")
_SET_QUOTA = text("SELECT set_quota(:team, :band, CAST(:limits AS jsonb))")

Limits = Mapping[str, int | None]
"""By resource. None removes a limit, and those that are not named stay as they are."""


def grant(connection: Connection, team: str, band: str, limits: Limits) -> None:
    connection.execute(_SET_QUOTA, {"team": team, "band": band, "limits": json.dumps(limits)})
    _set_team(connection, team, granted=band)
    record_direct(connection, None, "quota_set", f"{team} {band} {json.dumps(limits)}")


def revoke(connection: Connection, team: str, band: str) -> None:
    """Tasks that run in the band are left to run."""
    _set_team(connection, team, revoked=band)
    record_direct(connection, None, "quota_revoke", f"{team} {band}")


def set_weight(connection: Connection, team: str, weight: float) -> None:
    _set_team(connection, team, weight=weight)
    record_direct(connection, None, "quota_weight", f"{team} {weight:g}")


def set_pool(connection: Connection, limits: Limits) -> None:
    team, band = POOL
    connection.execute(_SET_QUOTA, {"team": team, "band": band, "limits": json.dumps(limits)})
    record_direct(connection, None, "quota_pool", json.dumps(limits))


def require_unused(connection: Connection, counter: str) -> None:
    """Tasks that took a counter from the cell hold none of a machine's of the same name."""
    query = "SELECT limits -> :name <> free -> :name FROM quota WHERE team = '*' AND limits ? :name"
    is_used = connection.scalar(text(query), {"name": counter})
    if is_used is None:
        raise InputError(f'The cell has no counter "{counter}". See `cellsched quota`.')
    if is_used:
        raise InputError(
            f'Tasks hold "{counter}". Set it to 0, and remove it once they have ended.'
        )


def has_tokens(connection: Connection, team: str) -> bool:
    query = text("SELECT EXISTS (SELECT FROM token WHERE team = :team)")
    return bool(connection.scalar(query, {"team": team}))


def _set_team(connection: Connection, team: str, **changes: object) -> None:
    unchanged = dict.fromkeys(("weight", "granted", "revoked"))
    connection.execute(_SET_TEAM, unchanged | changes | {"team": team})
