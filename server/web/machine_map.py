"""The map of machines: a square each, shaded by load. A large cell's come in blocks of 100."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from asyncpg import Record

Resource = Literal["cpu", "memory"]

BLOCK_SIDE = 10
BLOCK_SIZE = BLOCK_SIDE**2
SHADES = {
    "load-0": "empty",
    "load-1": "to 25%",
    "load-2": "to 50%",
    "load-3": "to 75%",
    "load-4": "to 90%",
    "load-5": "over 90%",
    "draining": "draining",
    "absent": "away or lost",
}
_SINGLY_MAX = 600
_SHADE_OF_PERCENT = [f"load-{sum(n > edge for edge in (0, 25, 50, 75, 90))}" for n in range(101)]
_SQUARES = [f"M{x} {y}.5h1" for y in reversed(range(BLOCK_SIDE)) for x in range(BLOCK_SIDE)]


class Tile(NamedTuple):
    name: str
    shade: str
    cpu: int
    memory: int


class Block(NamedTuple):
    first: str
    last: str
    paths: dict[str, str]
    """By shade: a stroke through each of its squares."""


class MachineMap(NamedTuple):
    tiles: list[Tile]
    blocks: list[Block]
    counts: Counter[str]


def draw_map(loads: Sequence[Record], by: Resource) -> MachineMap:
    shades = [
        _shade(state, is_draining, cpu if by == "cpu" else memory)
        for _, state, is_draining, cpu, memory in loads
    ]
    if len(loads) <= _SINGLY_MAX:
        pairs = zip(loads, shades, strict=True)
        tiles = [Tile(name, shade, cpu, memory) for (name, *_, cpu, memory), shade in pairs]
        return MachineMap(tiles, [], Counter(shades))
    blocks = [
        _block(loads[start : start + BLOCK_SIZE], shades[start : start + BLOCK_SIZE])
        for start in range(0, len(loads), BLOCK_SIZE)
    ]
    return MachineMap([], blocks, Counter(shades))


def _shade(state: str, is_draining: bool, percent: int) -> str:
    if state != "ready":
        return "absent"
    return "draining" if is_draining else _SHADE_OF_PERCENT[min(percent, 100)]


def _block(loads: Sequence[Record], shades: Sequence[str]) -> Block:
    """It fills from the bottom, fullest machines first: in name order it would look like noise."""
    paths = defaultdict[str, str](str)
    for shade, square in zip(sorted(shades, reverse=True), _SQUARES, strict=False):
        paths[shade] += square
    return Block(loads[0]["name"], loads[-1]["name"], paths)
