"""Request bodies as JSON, from the values that Python programs have at hand."""

import json
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.views import REQUEST_BYTES_MAX

_DEPTH_MAX = 200


def encode_body(body: object) -> bytes:
    try:
        payload = _dump_json(body)
    except TypeError, ValueError, RecursionError:  # the slower path converts, or names the key
        payload = _dump_json(_convert_value(body, ()))
    if len(payload) > REQUEST_BYTES_MAX:
        raise InputError(f"These jobs pass {REQUEST_BYTES_MAX >> 20}Mi. Submit fewer at a time.")
    return payload


def _dump_json(value: object) -> bytes:
    return json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


def _convert_value(value: Any, path: tuple[object, ...]) -> Any:
    if len(path) > _DEPTH_MAX:
        raise InputError(f"{_format_path(path[:3])} is nested over {_DEPTH_MAX} deep. Flatten it.")
    numpy = sys.modules.get("numpy")  # never imported here: that would slow every command
    if numpy and isinstance(value, numpy.ndarray):
        value = list(value) if value.ndim else value[()]
    if numpy and isinstance(value, numpy.floating):
        value = float(str(value))  # float() of float32(0.1) would round up to 101 millicores
    elif numpy and isinstance(value, numpy.timedelta64):
        value = value.astype("timedelta64[us]").item()
    elif numpy and isinstance(value, numpy.generic):
        value = value.item()

    match value:
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        case Mapping():
            return {
                _convert_key(key, path): _convert_value(item, (*path, key))
                for key, item in value.items()
            }
        case list() | tuple():
            return [_convert_value(item, (*path, index)) for index, item in enumerate(value)]
        case os.PathLike():
            value = os.fspath(value)
    try:
        _dump_json(value)
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 10]
        raise InputError(
            f"{_format_path(path)} is not UTF-8, near {near!a}. Rename or recode that."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{_format_path(path)} holds something that JSON cannot ({error}). "
            "Use UTF-8 text, numbers, paths, timedeltas, lists and dicts."
        ) from None
    return value


def _convert_key(key: object, path: tuple[object, ...]) -> object:
    if isinstance(converted := _convert_value(key, path), list | dict):
        raise InputError(f"{_format_path(path)} has the key {key!a:.80}. Use text or a number.")
    return converted


def _format_path(path: tuple[object, ...]) -> str:
    subject = "The request"
    if path and isinstance(path[0], int):
        subject, path = f"Job {path[0] + 1}", path[1:]
    return f"{subject}: {'.'.join(map(str, path))!a}" if path else subject
