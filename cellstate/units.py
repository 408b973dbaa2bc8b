"""Sizes, cores and durations, from and to the text that people type."""

import re
from collections.abc import Mapping

from cellsched.cellstate.errors import InputError

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([A-Za-z]*)")
_SCIENTIFIC = re.compile(rf"({_NUMBER})[eE][-+]?[0-9]{{1,2}}")  # as JSON may write a number
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _scaled_up(number: str, factor: int) -> int:
    """Exactly, as a float would not be: 2.007 * 1000 is 2007.0000000000002."""
    whole, _, decimals = number.partition(".")
    return -(-int(whole + decimals) * factor // int(10 ** len(decimals)))


def parse_bytes(value: object) -> int:
    """`512M` and `512 mb` are decimal, `512Mi` is binary, and fractions of a byte round up."""
    match = _AMOUNT.fullmatch(str(value).strip())
    if match and not match[2]:
        likely = f"{match[1]}B" if len(match[1]) > 6 else f"{match[1]}Mi or {match[1]}Gi"
        raise InputError(f'"{value}" has no unit. Write {likely}.')
    if not match or match[2].lower() not in _BYTES:
        raise InputError(f'"{value}" is not a size. Write it like 512Mi, 1.5Gi or 500M.')
    return _scaled_up(match[1], _BYTES[match[2].lower()])


def parse_cpu_millis(value: object) -> int:
    """Cores (`0.5`) or millicores (`500m`)."""
    text = str(value).strip()
    if _SCIENTIFIC.fullmatch(text):
        text = f"{float(text):.12f}"
    match = _AMOUNT.fullmatch(text)
    if match and match[2] == "M":
        raise InputError(f'"{value}" is not an amount of CPU. For millicores write {match[1]}m.')
    if not match or match[2] not in ("", "m"):
        raise InputError(
            f'"{value}" is not an amount of CPU. Write cores (0.5) or millicores (500m).'
        )
    return _scaled_up(match[1], 1 if match[2] else 1000)


def parse_gpu_millis(value: object) -> int:
    """A share of one device (`0.25` or `250m`), or a number of whole ones."""
    advice = "Write a share of one device (0.25) or a number of whole ones (2)."
    try:
        millis = parse_cpu_millis(value)
    except InputError:
        raise InputError(f'"{value}" is not an amount of GPU. {advice}') from None
    if millis > 1000 and millis % 1000:
        raise InputError(f'"{value}" would split a task over a whole and a shared GPU. {advice}')
    return millis


def parse_seconds(value: object) -> float:
    """One or more amounts with units, such as `90s` or `1h30m`."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise InputError(f'"{value}" has no unit. Write {text}s, {text}m or {text}h.')
    parts = _AMOUNT.findall(text)
    if not parts or _AMOUNT.sub("", text).strip() or any(unit not in _SECONDS for _, unit in parts):
        raise InputError(f'"{value}" is not a duration. Write it like 500ms, 90s, 1h30m or 2d.')
    return round(sum(float(number) * _SECONDS[unit] for number, unit in parts), 6)


def format_bytes(amount: int) -> str:
    for power, unit in ((4, "Ti"), (3, "Gi"), (2, "Mi"), (1, "Ki")):
        if amount >= 1024**power:
            return f"{round(amount / 1024**power, 2):g}{unit}"
    return f"{amount}B"


def format_cores(cpu_millis: int) -> str:
    return f"{cpu_millis / 1000:.10g}"


def format_quantity(name: str, amount: int) -> str:
    """As a job file would give it."""
    kind = name.removeprefix("production:").partition(":")[0]
    if kind in ("cpu", "gpu"):
        return format_cores(amount)
    return format_bytes(amount) if kind in ("memory", "disk") else f"{amount:,}"


def format_amounts(amounts: Mapping[str, int]) -> str:
    """As in "2 CPU, 4Gi and port 80"."""

    def phrase(name: str, amount: int) -> str:
        quantity = format_quantity(name, amount)
        match name.split(":"):
            case ["memory"]:
                return quantity
            case ["cpu" | "gpu"]:
                return f"{quantity} {name.upper()}"
            case ["production", resource]:
                return f"{phrase(resource, amount)} of production room"
            case ["gpu", device]:
                return f"{quantity} of GPU {device}"
            case ["port", "*"]:
                return f"{quantity} dynamic port{'' if amount == 1 else 's'}"
            case ["port", port]:
                return f"port {port}" if amount == 1 else f"{quantity} of port {port}"
        return f"{quantity} {name}"

    *others, last = (phrase(*item) for item in amounts.items())
    return f"{', '.join(others)} and {last}" if others else last


def format_size(cpu_millis: int, memory_bytes: int) -> str:
    return format_amounts({"cpu": cpu_millis, "memory": memory_bytes})


def format_seconds(seconds: float) -> str:
    for unit in ("d", "h", "m", "s"):
        if seconds >= _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.3g}{unit}"
    return f"{round(seconds * 1000, 2):.3g}ms"
