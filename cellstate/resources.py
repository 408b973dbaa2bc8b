"""Resources and ports as users write them, in a job's spec or a quota."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.shape import DISK, GPU
from cellsched.cellstate.units import parse_bytes, parse_cpu_millis
from cellsched.cellstate.validation import (
    WORD_LENGTH_MAX,
    CpuMillis,
    DiskBytes,
    GpuMillis,
    MemoryBytes,
    Model,
    limit_entries,
    matching,
    unknown_key,
)

COUNT_MAX = 10**12
NAMES_MAX = 32

COUNTER_NAME = re.compile(r"[a-z][a-z0-9_.-]{0,62}")
_MEANT = {"mem": "memory", "ram": "memory", "cores": "cpu", "core": "cpu", "storage": "disk"}
_STANDARD = "cpu", "memory", "disk", "gpu"


def standard_resource_like(name: str) -> str | None:
    """A counter with such a name would be a typing mistake, and its job would wait for ever."""
    word = re.sub(
        r"_(millis|bytes|mb|gb|count)$|^(num|n)_?(?=[cg]pu)", "", name[:WORD_LENGTH_MAX].lower()
    )
    if len(word) == 3 and word.endswith("pu") and word not in _STANDARD:  # a TPU is no mistake
        return None
    return _MEANT.get(word) or next(iter(get_close_matches(word, _STANDARD, 1, 0.75)), None)


def _counter_name(name: str) -> str:
    if meant := standard_resource_like(name):
        raise ValueError(f'"{name:.63}" cannot name a counter. Did you mean "{meant}"?')
    if not COUNTER_NAME.fullmatch(name):
        raise ValueError("name a counter with up to 63 small letters, digits, '.', '-' and '_'.")
    return name


CounterName = Annotated[str, AfterValidator(_counter_name)]
CounterAmounts = Annotated[
    dict[CounterName, Annotated[int, Field(ge=0, le=COUNT_MAX)]], limit_entries(NAMES_MAX)
]


class ResourceSpec(Model):
    """What each task reserves. Any other key names a counter, such as a licence."""

    cpu_millis: CpuMillis = Field(default=1000, validation_alias="cpu")
    memory_bytes: MemoryBytes = Field(default=1 << 30, validation_alias="memory")
    disk_bytes: DiskBytes = Field(default=0, validation_alias="disk")
    gpu_millis: GpuMillis = Field(default=0, validation_alias="gpu")
    counters: CounterAmounts = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather_counters(cls, data: Any) -> Any:
        if not isinstance(data, dict) or cls.spellings().issuperset(data):
            return data
        entries = ((key, value) for key, value in data.items() if key not in cls.spellings())
        if len(data) > NAMES_MAX + len(cls.spellings()):
            raise ValueError(
                f"it has {len(data):,} entries, and the limit is {NAMES_MAX} counters."
            )
        counters = {str(key)[:WORD_LENGTH_MAX]: value for key, value in entries}
        for key, value in counters.items():
            if meant := standard_resource_like(key):
                raise unknown_key(key, f'Did you mean "{meant}"?')
            if not (str(value).isdecimal() and COUNTER_NAME.fullmatch(key)):
                raise unknown_key(
                    key,
                    f"{suggestion(key, _STANDARD)} "
                    "If it is a counter of your own: those take a whole number, and small letters.",
                )
        given = data.get("counters")
        counters |= given if isinstance(given, dict) else {}
        return {key: data[key] for key in cls.spellings() & data.keys()} | {"counters": counters}

    def asks(self) -> dict[str, int]:
        if not (self.gpu_millis or self.disk_bytes or self.counters):
            return {}
        asks = {GPU: self.gpu_millis, DISK: self.disk_bytes, **self.counters}
        return {name: amount for name, amount in asks.items() if amount}


def parse_limit(name: str, value: object) -> int:
    """An amount of any resource that a quota can limit."""
    parsers = {"cpu": parse_cpu_millis, "gpu": parse_cpu_millis}
    if parse := (parsers | {"memory": parse_bytes, "disk": parse_bytes}).get(name):
        amount = 0 if str(value) == "0" else parse(value)
    else:
        try:
            _counter_name(name)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        if not re.fullmatch(r"[0-9]{1,12}", str(value)):
            raise InputError(f'{name}: "{value}" is not a whole number of up to 12 digits.')
        amount = int(str(value))
    if amount >= 1 << 62:
        raise InputError(f'{name}: "{value}" is too large. For no limit, leave it out.')
    return amount


def _limits(limits: dict[str, Any]) -> dict[str, int]:
    try:
        return {name: parse_limit(name, value) for name, value in limits.items()}
    except InputError as error:
        raise ValueError(error) from None


Limits = Annotated[dict[str, Any], AfterValidator(_limits), limit_entries(1000)]


def _ports_by_name(ports: object) -> object:
    """From `[http, {admin: 9000}]`; 0 leaves the number to the cell."""
    entries = ports if isinstance(ports, list | tuple) else [ports]
    all_pairs = (
        pair
        for entry in entries[:NAMES_MAX]
        for pair in (entry.items() if isinstance(entry, Mapping) else [(entry, 0)])
    )
    pairs: list[tuple[Any, Any]] = list(islice(all_pairs, NAMES_MAX + 1))
    if max(len(pairs), len(entries)) > NAMES_MAX:
        raise ValueError(f"the limit is {NAMES_MAX} ports.")
    for name, _ in pairs:
        if not isinstance(name, str) or name.isdecimal():
            raise ValueError(f"give each port a name, as in [http] or {{http: {name!s:.9}}}.")
    if len({name.upper().replace("-", "_") for name, _ in pairs}) < len(pairs):
        raise ValueError("two ports have the same name. Rename one.")
    return {name: port or 0 for name, port in pairs}


def _distinct(ports: dict[str, int]) -> dict[str, int]:
    if len(set(fixed := list(filter(None, ports.values())))) < len(fixed):
        raise ValueError("two ports have the same number. Change one.")
    return ports


PortName = Annotated[
    str, matching(r"[A-Za-z][A-Za-z0-9_-]{0,30}", "Start with a letter; then also digits, - and _.")
]
Ports = Annotated[
    dict[PortName, Annotated[int, Field(ge=0, le=65535)]],
    Field(max_length=NAMES_MAX),
    BeforeValidator(_ports_by_name, json_schema_input_type=list[Any] | dict[str, int]),
    AfterValidator(_distinct),
]
