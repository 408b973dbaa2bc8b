"""The parts of a job's spec that are about running it: its command, health, updates and image."""

import hashlib
import posixpath
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.resources import NAMES_MAX, PortName
from cellsched.cellstate.units import parse_bytes
from cellsched.cellstate.validation import WORD_LENGTH_MAX, Model, Seconds, limit_entries, matching

ARGUMENT_BYTES_MAX = (128 << 10) - 1
"""The kernel's limit on one argument, or one NAME=value, without its final NUL."""
ARGUMENTS_MAX = 32_768
HEALTH_COMMAND_BYTES_MAX = 16 << 10
PATH_BYTES_MAX = 4095
URL_BYTES_MAX = 8 << 10


def limit_bytes(size_max: int) -> AfterValidator:
    def validate(text: str) -> str:
        if (size := len(text.encode())) > size_max:
            raise ValueError(f"it has {size:,} bytes, and the limit is {size_max:,}.")
        return text

    return AfterValidator(validate)


def _argv(command: object) -> object:
    if isinstance(command, str) and command.strip():
        return ["/bin/sh", "-c", command]
    if not isinstance(command, list | tuple) or not command or command[0] == "":
        raise ValueError("give text to run in sh, or a list of a program and its arguments.")
    return command


Text = Annotated[
    str, limit_bytes(ARGUMENT_BYTES_MAX), matching(r"[^\x00]*", "Remove the NUL character.")
]
Directory = Annotated[
    str, limit_bytes(PATH_BYTES_MAX), matching(r"/[^\x00]*", "Give an absolute path.")
]
Command = Annotated[
    list[Text],
    limit_entries(ARGUMENTS_MAX),
    BeforeValidator(_argv, json_schema_input_type=str | list[str]),
]
UrlPath = Annotated[
    str, matching(r"/[!-~]{0,2000}", "Give a path such as /health, without spaces.")
]


class HealthSpec(Model):
    """`http` asks `port` for a path, `command` runs beside the task, and `port` alone connects."""

    http: UrlPath | None = None
    port: PortName | None = None
    command: Command | None = None
    interval_seconds: Seconds = Field(2.0, validation_alias="interval")
    timeout_seconds: Seconds = Field(5.0, validation_alias="timeout")
    failures: int = Field(3, ge=1, le=1000)
    start_seconds: Seconds = Field(300.0, validation_alias="start_timeout")

    @classmethod
    def advice_for(cls, unknown_key: str) -> str:
        if unknown_key == "tcp":
            return "To check that a port takes connections, write health: {port: NAME}."
        return super().advice_for(unknown_key)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.command) == bool(self.http or self.port):
            raise ValueError('give "http" or "port", or else "command".')
        if len(" ".join(self.command or ()).encode()) > HEALTH_COMMAND_BYTES_MAX:
            raise ValueError(
                f'the limit for "command" is {HEALTH_COMMAND_BYTES_MAX:,} bytes. Move it to a file.'
            )
        if min(self.interval_seconds, self.timeout_seconds, self.start_seconds) < 0.1:
            raise ValueError("give its times as 100ms or more.")
        return self


class UpdateSpec(Model):
    """How a service's tasks are replaced, in an update or a drain."""

    max_unavailable: int | None = Field(None, ge=0, le=1_000_000)
    """By default a tenth of the count, and at least 1."""
    deadline_seconds: Seconds = Field(600.0, validation_alias="deadline")
    on_failure: Literal["rollback", "pause"] = "rollback"
    settle_seconds: Seconds = Field(2.0, validation_alias="settle")
    """How long a new task must have been healthy before another is replaced."""
    linger_seconds: Seconds = Field(2.0, validation_alias="linger")
    """How long a task with ports runs on after it has been taken out of discovery."""

    @model_validator(mode="after")
    def _has_time(self) -> Self:
        if self.deadline_seconds <= self.settle_seconds:
            raise ValueError('"deadline" must be longer than "settle", or every update would fail.')
        return self


class ImageSpec(Model):
    """A root filesystem: a directory or tarball on each machine, or a tarball at a URL."""

    source: Annotated[
        str,
        limit_bytes(URL_BYTES_MAX),
        matching(
            r"/[^\x00]*|https?://[!-~]+",
            "Give an absolute path or an http(s) URL; `docker export` makes a tarball.",
        ),
    ]
    sha256: (
        Annotated[
            str,
            matching(r"[0-9a-fA-F]{64}", "Give what sha256sum prints."),
            AfterValidator(str.lower),
        ]
        | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _verifiable(self) -> Self:
        if not self.source.startswith("/") and not self.sha256:
            raise ValueError("a URL needs its checksum: image: {source: URL, sha256: ...}")
        return self

    @property
    def key(self) -> str:
        """Tells schedulers which machines have it, and not where it is from."""
        return hashlib.sha256((self.sha256 or self.source).encode()).hexdigest()[:16]


def _volume(text: str) -> str:
    host, inside, mode = [*text.split(":"), "", ""][:3]
    if inside in ("ro", "rw") and not mode:
        inside, mode = "", inside
    paths = [posixpath.normpath(path) for path in (host, inside or host)]
    if (
        text.count(":") > 2
        or mode not in ("", "ro", "rw")
        or not all(p.startswith("/") for p in paths)
    ):
        raise ValueError("write a volume as /on/host, /on/host:/inside or /on/host:/inside:ro.")
    return ":".join([*paths, mode or "rw"])


Volume = Annotated[Text, limit_bytes(PATH_BYTES_MAX), AfterValidator(_volume)]


def _normalize_umask(value: object) -> str:
    # A number is ambiguous: 18 could be 0o022.
    if not isinstance(value, str) or not re.fullmatch(r"0?[0-7]{1,3}", value):
        raise ValueError('give octal digits as text, such as "0077".')
    return value.zfill(4)


def _parse_rlimits(limits: dict[str, Any]) -> dict[str, int | str]:
    parsed: dict[str, int | str] = {}
    for name, value in limits.items():
        text = str(value)[:WORD_LENGTH_MAX]
        if text == "unlimited":
            parsed[name] = text
        elif name != "nofile":
            try:
                parsed[name] = 0 if text == "0" else min(parse_bytes(text), 1 << 62)
            except InputError as error:
                raise ValueError(f"{name}: {error}") from None
        elif re.fullmatch(r"[0-9]{1,10}", text):
            parsed[name] = int(text)
        else:
            raise ValueError(f'nofile: "{text}" is not a whole number of up to 10 digits.')
    return parsed


Umask = Annotated[str, BeforeValidator(_normalize_umask)]
Rlimits = Annotated[
    dict[Literal["nofile", "stack", "memlock", "core"], Any],
    AfterValidator(_parse_rlimits),
    limit_entries(NAMES_MAX),
]
