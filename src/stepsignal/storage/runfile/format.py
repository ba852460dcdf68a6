"""Run file format 1: a row to a line of strict JSON, and back. See docs/formats.md."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from functools import lru_cache
from typing import Any, Sequence

import numpy as np
import orjson

from stepsignal.rows.window import ROW_PHASES, Window, exact_array

LINE_START = b'{"step":'
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
NUMBERS = frozenset({int, float, bool})
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def encode_window(window: Window) -> bytes:
    """Format all rows with one template, so that names and types are looked at once."""
    steps, epochs, times, columns = window.table
    template = [
        b'{"step":%%d,"epoch":%d,"phase":"%b","time":%%b' % (epochs[0], window.phase.encode())
    ]
    fields: list[Sequence[Any]] = [steps, _encode_column(times)]
    for name, (values, rows) in columns.items():
        key, texts = _key(name), _encode_column(values)
        if len(rows) == len(steps):
            template.append(key.replace(b"%", b"%%") + b"%b")
            fields.append(texts)
        else:
            template.append(b"%b")
            sparse = [b""] * len(steps)
            for row, text in zip(rows, texts):
                sparse[row] = key + text
            fields.append(sparse)
    return b"".join(map((b"".join(template) + b"}\n").__mod__, zip(*fields)))


@lru_cache(maxsize=4096)
def _key(name: str) -> bytes:
    return f",{_dumps(name)}:".encode()


def _encode_column(values: Sequence[Any]) -> list[bytes]:
    """orjson is given the numbers. It would write NaN as null, and refuses a long integer."""
    with suppress(orjson.JSONEncodeError):
        text = orjson.dumps(values)
        if b"n" not in text and b'"' not in text:
            return text[1:-1].split(b",")
    return [_dumps(encode_value(value)).encode() for value in values]


def encode_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return encode_value(value.tolist()) if value.size else {"empty": list(value.shape)}
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, str) and value in _NON_FINITE:
        return {"text": value}
    if isinstance(value, complex):
        return {"real": encode_value(value.real), "imag": encode_value(value.imag)}
    return value


def decode_line(line: str | bytes) -> dict[str, Any]:
    """Return a line's row, or raise a ValueError that says what is wrong with it."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    if type(row) is not dict:
        raise ValueError("not a JSON object")
    for name in ("step", "epoch"):
        if type(row.get(name)) is not int or not 0 <= row[name] < 2**63:
            raise ValueError(f"{name!r} must be a whole number, got {row.get(name)!r}")
    if row.get("phase") not in ROW_PHASES:
        raise ValueError(f"'phase' must be one of {ROW_PHASES}, got {row.get('phase')!r}")
    if type(row.get("time")) not in (int, float) or not abs(row["time"]) < 1e18:
        raise ValueError(f"'time' must be a number of seconds, got {row.get('time')!r}")
    for name, value in list(row.items()):
        if value is None:  # tools that save a table again write null for an absent value
            del row[name]
        elif type(value) not in NUMBERS:
            row[name] = decode_value(name, value)
    return row


def decode_value(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _NON_FINITE.get(value, value)
    if isinstance(value, list):
        return exact_array([decode_value(name, item) for item in value])
    if type(value) in NUMBERS:
        return value
    keys = set(value or ())
    try:
        if keys == {"text"}:
            return str(value["text"])
        if keys == {"real", "imag"}:
            return complex(decode_value(name, value["real"]), decode_value(name, value["imag"]))
        if keys == {"empty"} and 0 in value["empty"]:
            return exact_array([]).reshape(value["empty"])
    except TypeError:
        pass
    raise ValueError(f"{name!r} holds {value!r}, which is no value of this format")
