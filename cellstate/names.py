"""What jobs, schedulers, teams and tokens may be called."""

import re

from cellsched.cellstate.errors import InputError

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
NAME_RULE = "Use up to 63 letters, digits, dots, dashes and underscores, led by a letter or digit."


def checked_name(word: str, what: str = "") -> str:
    """`what` stands for the word in the message."""
    if not NAME.fullmatch(word):
        raise InputError(f"{what or repr(word)} is not allowed as a name. {NAME_RULE}")
    return word


def checked_secret_name(word: str) -> str:
    return checked_name(word, "That")  # it may be the value, given in the wrong place
