"""Errors meant for people. Each message gives the object, the numbers and the next step."""

from collections.abc import Iterable


class CellError(Exception):
    """Something failed, and the message says what to do about it."""

    exit_code = 1
    http_status = 500


class InputError(CellError):
    """The request is wrong, and nothing was changed."""

    exit_code = 2
    http_status = 422


class NotFoundError(InputError):
    http_status = 404


class AccessError(CellError):
    http_status = 401


class ForbiddenError(AccessError):
    http_status = 403


class UnavailableError(CellError):
    """A part of the cell cannot be reached; trying again later may work."""

    http_status = 503
    retry_after_seconds = 0.0


class NoDatabaseError(UnavailableError):
    """It says where the database is, so a server does not pass it on."""


class LoginRefusedError(NoDatabaseError):
    pass


class SchemaVersionError(NoDatabaseError):
    """The database belongs to another release. A running process exits, to be restarted."""


class TooManyRequestsError(UnavailableError):
    http_status = 429


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to a mistyped word, or all of them."""
    from difflib import get_close_matches  # the supervisor imports this module, so not `lazy`

    choices = sorted(choices)
    nearest = get_close_matches(word.lower(), choices, n=1) or [
        choice for choice in choices if len(word) > 2 and choice.startswith(word)
    ]
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."
