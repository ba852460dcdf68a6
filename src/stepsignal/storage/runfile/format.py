"""Run file format 1: encodes and decodes a row as a line of strict JSON. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import reprlib
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import takewhile
from operator import mul
from typing import Any, Iterator, Sequence

import numpy as np
import orjson

from stepsignal.rows.names import RESERVED
from stepsignal.rows.window import ROW_PHASES, Window, exact_array
from stepsignal.support import limits

LINE_START = b'{"step":'
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
NUMBERS = frozenset({int, float, bool})
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_short = reprlib.repr
_ITEMS_AT_ONCE = 2**16
_START_OF_NULL, _QUOTE = b'n"'  # a search for an integer is quicker than one for bytes


def superseded_path(run_path: str) -> str:
    stem, extension = os.path.splitext(run_path)
    return f"{stem}.superseded{extension}"


def encode_window(window: Window) -> tuple[bytes, list[ValueError]]:
    """Return the lines, and an error for each value that is past a limit and was left out."""
    refused: list[ValueError] = []
    with suppress(ValueError):
        text = _format_rows(window)
        if len(text) <= limits.LINE_BYTES or max(map(len, text.split(b"\n"))) < limits.LINE_BYTES:
            return text, refused
    return b"".join(_format_what_fits(row, refused) for row in window.rows()), refused


def _format_rows(window: Window) -> bytes:
    """Format all rows column by column, so that names and types are looked at once."""
    steps, epochs, times, columns = window.table
    time_key = b',"epoch":%d,"phase":"%b","time":' % (epochs[0], window.phase.encode())
    full = [values for values, _ in columns.values() if len(values) == len(steps)]
    if len(full) == len(columns) and NUMBERS.issuperset([type(values[0]) for values in full]):
        numbers = _dump_numbers(_interleaved([steps, times, *full]))
        if numbers is not None:  # each comma between two numbers gives way to a key
            keys = (time_key, *map(_key, columns), b"}\n" + LINE_START) * len(steps)
            return b"%b%b}\n" % (LINE_START, numbers.replace(b",", b"%b") % keys[:-1])
    fields: list[Sequence[Any]] = [[LINE_START] * len(steps), _encode_column(steps)]
    fields += [time_key] * len(steps), _encode_column(times)
    shared: list[bytearray] = []
    for name, (values, rows) in columns.items():
        key, texts = _key(name), _encode_column(values)
        if len(rows) == len(steps):
            fields += [key] * len(steps), texts
            continue
        if fields[-1] is not shared:  # a field for each such name would cost rows times names
            shared = [bytearray() for _ in steps]
            fields.append(shared)
        for row, text in zip(rows, texts):
            shared[row] += key + text
    return b"".join(_interleaved([*fields, [b"}\n"] * len(steps)]))


def _interleaved(fields: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the first item of each field, then the second item of each, and so on."""
    width = len(fields)
    items: list[Any] = [None] * (width * len(fields[0]))
    for index, field in enumerate(fields):
        items[index::width] = field
    return items


def _format_what_fits(row: dict[str, Any], refused: list[ValueError]) -> bytes:
    """Format one row. If its line is too long, the largest values are left out."""
    texts, problems, room = {}, {}, limits.LINE_BYTES - len(b"}\n")
    for name in sorted(row, key=lambda name: -1 if name in RESERVED else _size_of(row[name])):
        try:
            texts[name] = _encode(row[name], room - len(_key(name)))
            room -= len(_key(name)) + len(texts[name])
        except ValueError as problem:
            problems[name] = str(problem)
    refused += (
        ValueError(
            f"{name!r} of step {row['step']} is left out of the run file: {problem}; "
            "record a summary of it, or save it in a file of its own"
        )
        for name, problem in problems.items()
    )
    parts = [part for name in row if name in texts for part in (_key(name), texts[name])]
    return b"".join([b"{", parts[0][1:], *parts[1:], b"}\n"])


def _size_of(value: Any) -> int:
    return len(value) if isinstance(value, str) else getattr(value, "size", 0)


@lru_cache(maxsize=4096)
def _key(name: str) -> bytes:
    return f",{_dumps(name)}:".encode()


def _dump_numbers(values: Sequence[Any]) -> bytes | None:
    """Return the values' texts with commas between them, or None unless all are plain numbers.

    orjson would write NaN as null, and refuses a long integer.
    """
    try:
        text = orjson.dumps(values)
    except orjson.JSONEncodeError:
        return None
    return None if _START_OF_NULL in text or _QUOTE in text else text[1:-1]


def _encode_column(values: Sequence[Any]) -> list[bytes]:
    """Return the text of each value."""
    numbers = None if isinstance(values[0], str) else _dump_numbers(values)
    if numbers is not None:
        return numbers.split(b",")
    if max(map(_size_of, values)) > _ITEMS_AT_ONCE:
        raise ValueError("a large value goes row by row, where the room that is left is known")
    return [_encode(value, limits.LINE_BYTES) for value in values]


def _encode(value: Any, room: int) -> bytes:
    """Return a value's text. Raise as soon as that is known to be longer than ``room``."""
    if isinstance(value, np.ndarray):
        if value.ndim > limits.DEPTH or not 0 < value.size <= limits.ARRAY_ITEMS:
            _check_shape("it", value.shape)
    elif isinstance(value, int) and abs(value) > limits.LARGEST_INTEGER:
        raise ValueError(f"it is {limits.TOO_MANY_DIGITS}")
    pieces = []
    if _size_of(value) <= room:
        for piece in _pieces_of(value):
            pieces.append(piece)
            room -= len(piece)
            if room < 0:
                break
        else:
            return b"".join(pieces)
    raise ValueError(f"its line is {limits.TOO_LONG}")


def _pieces_of(value: Any) -> Iterator[bytes]:
    """Yield a value's text. A large array is yielded in pieces, which take little memory."""
    if not isinstance(value, np.ndarray) or value.size <= _ITEMS_AT_ONCE:
        yield _dumps(encode_value(value)).encode()
        return
    rows = _ITEMS_AT_ONCE // (value.size // len(value))
    for start in range(0, len(value), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield _dump_items(value[start : start + rows])[1:-1]
        else:
            yield from _pieces_of(value[start])
    yield b"]"


def _dump_items(array: Any) -> bytes:
    """Return an array's text. orjson writes numbers many times faster than `json` does."""
    if array.dtype.kind not in "biuf":
        return _dumps(encode_value(array)).encode()
    if not np.isfinite(array).all():
        numbers, array = array, array.astype(object)
        for text, special in _NON_FINITE.items():
            array[np.isnan(numbers) if text == "NaN" else numbers == special] = text
    return orjson.dumps(array.tolist())


def _check_shape(what: str, shape: Sequence[int], depth: int = 0) -> None:
    if depth + len(shape) > limits.DEPTH:
        raise ValueError(f"{what} is {limits.TOO_DEEP}")
    # An array without items still makes a list for each row when it is converted to lists.
    if reduce(mul, takewhile(bool, shape), 1) > limits.ARRAY_ITEMS:
        raise ValueError(f"{what} has the shape {_short(tuple(shape))}, {limits.TOO_MANY_ITEMS}")


def encode_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if not value.size:
            return {"empty": list(value.shape)}
        is_plain = value.size > 8 and value.dtype.kind in "biuf" and np.isfinite(value).all()
        return value.tolist() if is_plain else encode_value(value.tolist())
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        if math.isnan(value):
            return "NaN"
        return "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, str) and value in _NON_FINITE:
        return {"text": value}
    if isinstance(value, complex):
        return {"real": encode_value(value.real), "imag": encode_value(value.imag)}
    return value


def decode_line(line: str | bytes) -> dict[str, Any]:
    """Return a line's row, or raise a ValueError that says what is wrong with it."""
    try:
        row = json.loads(line)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"not valid JSON ({getattr(error, 'msg', error)})") from None
    except RecursionError:
        raise ValueError(f"a value is {limits.TOO_DEEP}") from None
    except ValueError:  # Python's limit on an integer's digits, which is also ours
        raise ValueError(f"a value is {limits.TOO_MANY_DIGITS}") from None
    if type(row) is not dict:
        raise ValueError("not a JSON object")
    for name in ("step", "epoch"):
        number = row[name] = _whole(row.get(name))
        if type(number) is not int or not 0 <= number < 2**63:
            raise ValueError(f"{name!r} must be a whole number, got {_short(number)}")
    if row.get("phase") not in ROW_PHASES:
        raise ValueError(f"'phase' must be one of {ROW_PHASES}, got {_short(row.get('phase'))}")
    if type(row.get("time")) not in (int, float) or not abs(row["time"]) < 1e18:
        raise ValueError(f"'time' must be a number of seconds, got {_short(row.get('time'))}")
    for name, value in list(row.items()):
        if value is None:  # tools that save a table again write null for an absent value
            del row[name]
        elif type(value) not in NUMBERS:
            row[name] = decode_value(name, value)
    return row


def _whole(number: Any) -> Any:
    """Return a whole float as an integer, because some tools rewrite 1 as 1.0."""
    return int(number) if type(number) is float and number.is_integer() else number


def decode_value(name: str, value: Any, depth: int = 0) -> Any:
    if isinstance(value, str):
        return _NON_FINITE.get(value, value)
    if isinstance(value, list):
        if depth >= limits.DEPTH:
            raise ValueError(f"{name!r} is {limits.TOO_DEEP}")
        return exact_array([decode_value(name, item, depth + 1) for item in value])
    if type(value) in NUMBERS:
        return value
    keys = set(value or ())
    listed = value["empty"] if keys == {"empty"} and type(value["empty"]) is list else []
    shape = [*map(_whole, listed)]
    is_shape = {*map(type, shape)} == {int} and min(shape) == 0
    if is_shape:
        _check_shape(repr(name), shape, depth)
    with suppress(TypeError, ValueError, OverflowError):
        if keys == {"text"} and type(value["text"]) is str:
            return value["text"]
        if keys == {"real", "imag"}:
            return complex(float(value["real"]), float(value["imag"]))
        if is_shape:
            return exact_array([]).reshape(shape)
    raise ValueError(f"{name!r} holds {_short(value)}, which is no value of this format")
