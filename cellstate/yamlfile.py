"""YAML 1.2 or JSON files, read so that a mistake can be traced to its line."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.units import format_bytes
from cellsched.cellstate.validation import Location

FILE_BYTES_MAX = 16 << 20
VALUES_MAX = 2_000_000
DEPTH_MAX = 100

_TAG = "tag:yaml.org,2002:"
_GUESSED_TAGS = {_TAG + name for name in ("int", "float", "bool", "timestamp", "value")}
_FREE_FORM = {"hints", "options"}


@dataclass(frozen=True)
class Entry:
    """A document, or an item of one that is a list."""

    path: Path
    node: Node
    content: Any

    def place_of(self, location: Location) -> str:
        node, mark = self.node, self.node.start_mark
        for part in location:
            for key, value in node.value if isinstance(node, MappingNode) else ():
                if key.value == part:
                    mark, node = key.start_mark, value
        return f"{self.path}:{mark.line + 1}"


def read_entries(path: Path) -> list[Entry]:
    """`-` is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            content = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > FILE_BYTES_MAX:
        raise InputError(f"{path} is larger than {format_bytes(FILE_BYTES_MAX)}. Split it.")

    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = DEPTH_MAX
    try:
        nodes = [
            node
            for root in yaml.compose_all(content)
            for node in (root.value if isinstance(root, SequenceNode) else [root])
            if node.tag != _TAG + "null"
        ]
        _keep_text_as_typed(path, nodes)
        return [Entry(path, node, yaml.constructor.construct_document(node)) for node in nodes]
    except MarkedYAMLError as error:
        raise InputError(f"{path}:{error.problem_mark.line + 1}: {_explain(error)}") from None
    except YAMLError:
        raise InputError(f"{path} is not plain text in UTF-8. Save it as that.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not plain YAML ({error}). Simplify it.") from None


def _keep_text_as_typed(path: Path, roots: list[Node]) -> None:
    """Stop YAML guessing types: `1.10` and `007` must reach a command or a label unchanged.

    The spec converts what should be a number. Only hints and options have no spec to go by.
    """
    stack = [(root, False, 0) for root in roots]
    for _ in range(VALUES_MAX):
        if not stack:
            return
        node, free_form, depth = stack.pop()
        if depth > DEPTH_MAX:  # the parser's own limit does not follow aliases
            raise InputError(f"{path} nests more than {DEPTH_MAX} deep. Check its aliases.")
        if isinstance(node, ScalarNode):
            # JSON writes a character beyond U+FFFF as two escapes, which YAML leaves apart.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            if node.tag in _GUESSED_TAGS and (not free_form or node.tag == _TAG + "timestamp"):
                node.tag = _TAG + "str"
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                # A sweep names what it varies by a dotted path.
                opens = isinstance(key, ScalarNode) and _FREE_FORM & set(key.value.split("."))
                typed = free_form or bool(opens and not isinstance(value, ScalarNode))
                stack += [(key, False, depth + 1), (value, typed, depth + 1)]
        else:
            stack += [(item, free_form, depth + 1) for item in node.value]
    raise InputError(f"{path} expands to more than {VALUES_MAX:,} values. Check its aliases.")


def _explain(error: MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "duplicate key" in problem:
        # The rest of the library's message quotes both values, which may be secret.
        return f'{problem.partition(" with value")[0]}. Remove one, or put "---" between jobs.'
    if isinstance(error, MaxDepthExceededError):
        return f"this is nested more than {DEPTH_MAX} deep. Flatten it."
    if "'\\t'" in problem:
        return "YAML cannot be indented with tabs. Use spaces."
    return f"{problem}. Check for odd indentation or spaces, and quote text with ': ' or '*'."
