"""What job specs and experiments share: amounts with units, and messages for mistakes."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.names import NAME, NAME_RULE
from cellsched.cellstate.shape import GPUS_MAX, WHOLE_GPU
from cellsched.cellstate.units import (
    format_bytes,
    format_cores,
    format_seconds,
    parse_bytes,
    parse_cpu_millis,
    parse_gpu_millis,
    parse_seconds,
)

Location = tuple[int | str, ...]
WORD_LENGTH_MAX = 100
"""Of a key or an amount. Longer input is neither parsed nor repeated in a message."""


class SpecError(InputError):
    """A mistake in a document, with the keys that lead to it."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    sections: ClassVar[tuple[str, ...]] = ()
    """Keys that may be left with nothing under them, as when their lines are commented out."""

    @classmethod
    @cache
    def spellings(cls) -> frozenset[str]:
        return frozenset(str(f.validation_alias or name) for name, f in cls.model_fields.items())

    @classmethod
    def advice_for(cls, unknown_key: str) -> str:
        return suggestion(unknown_key, cls.spellings())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not cls.spellings().issuperset(data):
            key = next(str(key)[:WORD_LENGTH_MAX] for key in data if key not in cls.spellings())
            raise unknown_key(key, cls.advice_for(key))
        if None in data.values():
            return {k: v for k, v in data.items() if v is not None or k not in cls.sections}
        return data


def unknown_key(key: str, advice: str) -> PydanticCustomError:
    return PydanticCustomError("unknown", "", {"key": key, "advice": advice})


def explain(invalid: ValidationError) -> tuple[Location, str]:
    """Where the first mistake is, and what to do about it."""
    error = invalid.errors()[0]
    location = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "unknown":
        location += (error["ctx"]["key"],)
    path = ".".join(str(part)[:WORD_LENGTH_MAX] for part in location)
    where = f"{path}: " if path else ""
    match error["type"]:
        case "unknown":
            message = f'unknown key "{path}". {error["ctx"]["advice"]}'
        case "missing":
            message = f'"{path}" is missing. Add it.'
        case _ if error["input"] is None and path:
            message = (
                f'{where}the value is missing. Give one ("" for empty text), or remove the key.'
            )
        case "model_type" | "dict_type":
            message = f"{where}expected lines of the form key: value, with a space after the colon."
        case "value_error":
            message = f"{where}{error['ctx']['error']}"
        case _:
            message = f"{where}{error['msg'].replace('Input should', 'it should')}."
    return location, message


def _amount(
    parse: Callable[[object], float], show: Callable[[Any], str], least: float, most: float
) -> BeforeValidator:
    def validate(value: object) -> float:
        if len(str(value)) > WORD_LENGTH_MAX:
            raise ValueError(f"the limit is {WORD_LENGTH_MAX} characters. Shorten it.")
        try:
            amount = parse(value)
        except InputError as error:
            raise ValueError(error) from None
        if not least <= amount <= most:
            raise ValueError(f'"{value}" is out of range. Use {show(least)} to {show(most)}.')
        return amount

    return BeforeValidator(validate, json_schema_input_type=str | float)


def limit_entries(count_max: int) -> BeforeValidator:
    """Unlike `max_length` on a map, this rejects the input before validating any entry."""

    def validate(value: object) -> object:
        if isinstance(value, dict | list | tuple) and len(value) > count_max:
            raise ValueError(f"it has {len(value):,} entries, and the limit is {count_max:,}.")
        return value

    return BeforeValidator(validate)


def matching(pattern: str, rule: str) -> AfterValidator:
    matches = re.compile(pattern).fullmatch

    def validate(text: str) -> str:
        if not matches(text):
            raise ValueError(f"{json.dumps(text[:80], ensure_ascii=False)} is not allowed. {rule}")
        return text

    return AfterValidator(validate)


CPU_MILLIS_MIN = 10
MEMORY_BYTES_MIN = 1 << 20
SECONDS_MAX = 999 * 86400

Name = Annotated[str, matching(NAME.pattern, NAME_RULE)]
Label = Annotated[
    str, matching(r"[^\x00-\x1f\ud800-\udfff]{1,253}", "Use 1 to 253 characters on one line.")
]
CpuMillis = Annotated[int, _amount(parse_cpu_millis, format_cores, CPU_MILLIS_MIN, 10**8)]
MemoryBytes = Annotated[int, _amount(parse_bytes, format_bytes, MEMORY_BYTES_MIN, 1 << 50)]
DiskBytes = Annotated[int, _amount(parse_bytes, format_bytes, 0, 1 << 50)]
GpuMillis = Annotated[int, _amount(parse_gpu_millis, format_cores, 0, GPUS_MAX * WHOLE_GPU)]
Seconds = Annotated[float, _amount(parse_seconds, format_seconds, 0, SECONDS_MAX)]
