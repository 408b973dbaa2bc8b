"""The OS users that tasks run as."""

import os
import pwd
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cellsched.cellstate.attempts import Launch

_SHARED_USER = "nobody"
_TEAM_IDS = range(0x7000_0000, 0x7800_0000)  # where no distribution assigns any


class StartError(Exception):
    pass


def user_of(launch: Launch, registry: Path) -> pwd.struct_passwd:
    """Each team that was left with `nobody` gets ids of its own, so that none can harm another."""
    name = launch.user
    if name == str(os.geteuid()):  # a container's user often has no name
        return pwd.struct_passwd((name, "", os.geteuid(), os.getegid(), "", "", ""))
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise StartError(
            f'This machine has no user "{name}". Add one, or use a token with another --run-as.'
        ) from None
    if name != _SHARED_USER or os.geteuid() != 0 or launch.team == "default":
        return user
    own = _allocate_team_id(launch.team, registry)
    return pwd.struct_passwd((*user[:2], own, own, *user[4:]))


@cache
def _allocate_team_id(team: str, registry: Path) -> int:
    """A hash of the name, or the next free id after it. Each id is a link to its team's name."""
    registry.mkdir(exist_ok=True)
    index = zlib.crc32(team.encode())
    while True:
        user_id = _TEAM_IDS[index % len(_TEAM_IDS)]
        with suppress(FileExistsError):  # atomic, since both the agent and the supervisor allocate
            (registry / str(user_id)).symlink_to(team)
        if os.readlink(registry / str(user_id)) == team:
            return user_id
        index += 1


def groups_to_switch_to(user: pwd.struct_passwd) -> list[int] | None:
    """None if that is who we are already."""
    if user.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise StartError(
            f'The task must run as "{user.pw_name}", but this agent is not root and cannot switch '
            "users. Run it as root, or submit with a token whose --run-as is the agent's user."
        )
    return os.getgrouplist(user.pw_name, user.pw_gid)
