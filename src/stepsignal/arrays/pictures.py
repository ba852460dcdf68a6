"""Turns an array of images, in any usual layout and range, into one picture."""

from __future__ import annotations

import base64
import io
import math
from typing import Any, Sequence

import numpy as np

from stepsignal.arrays.pending import PastLimitError, UnsupportedValueError
from stepsignal.support import limits

_CHANNELS = (1, 3, 4)
_LARGEST_EMBEDDED_PNG = 150_000  # bytes
_GAP = 2  # pixels between the images of a grid


def channel_axis(shape: Sequence[int]) -> int | None:
    """Return the channel axis as a negative index, or None if the image has no such axis.

    Refuse a shape that is not that of an image or a batch of images, or that is too large.
    """
    axes = {3: (2, 0), 4: (3, 1)}.get(len(shape), ())
    # A shape of (4, height, width) is far more often a batch of grey images than one RGBA image.
    possible = [axis for axis in axes if shape[axis] in _CHANNELS and (axis or shape[0] != 4)]
    axis = min(possible, key=shape.__getitem__, default=None)
    if 0 in shape or (axis is None and len(shape) not in (2, 3)):
        raise UnsupportedValueError(
            f"an image of shape {tuple(shape)}; give height x width, with 1, 3 or 4 channels "
            "first or last, or a batch of those"
        )
    axis = None if axis is None else axis - len(shape)
    check_size(shape, axis)
    return axis


def check_size(shape: Sequence[int], axis: int | None) -> None:
    channels = 1 if axis is None else shape[axis]
    if np.prod(tuple(shape), dtype=float) / channels > limits.IMAGE_PIXELS:
        raise PastLimitError(
            f"an image of shape {tuple(shape)}, past the limit of {limits.IMAGE_PIXELS:,} pixels; "
            "scale it down, or give fewer"
        )


def to_picture(array: Any, axis: int | None) -> Any:
    """Return a read-only uint8 array of height x width x channels. A batch becomes a grid."""
    array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    images = _to_bytes(array)
    picture = np.ascontiguousarray(images if images.ndim == 3 else _grid(images))
    picture.flags.writeable = False
    return picture


def _to_bytes(array: Any) -> Any:
    """Scale the values to uint8, and stretch them if they lie outside their dtype's usual range."""
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    white = 255 if array.dtype.kind in "iu" else 1
    if low >= 0 and high <= white:
        low, high = 0, white
    elif low == high:
        low, high = min(low, 0), max(high, 0)
    if (low, high, white) == (0, 255, 255):
        return array.astype(np.uint8)
    with np.errstate(all="ignore"):
        brightness = np.nan_to_num((array.astype(np.float64) - low) / (high - low))
    return np.rint(brightness.clip(0, 1) * 255).astype(np.uint8)


def _grid(images: Any) -> Any:
    count, height, width, channels = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.zeros((rows * columns, height + _GAP, width + _GAP, channels), np.uint8)
    cells[:count, :height, :width] = images
    by_line = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return by_line.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP]


def is_drawing(value: Any) -> bool:
    """Return whether the value is a Matplotlib figure or a Pillow image."""
    return hasattr(value, "savefig") or hasattr(value, "getbands")


def pixels_of(drawing: Any) -> Any:
    """Return the pixels of a Matplotlib figure or a Pillow image, with the channels last."""
    from PIL.Image import open as open_image

    if hasattr(drawing, "savefig"):
        check_size([int(inches * drawing.dpi) for inches in drawing.get_size_inches()], None)
        file = io.BytesIO()
        drawing.savefig(file, format="png", dpi=drawing.dpi)
        drawing = open_image(file)
    check_size(drawing.size, None)
    if drawing.mode[0] in "FI":  # these modes exceed a byte, and `convert` would clip them
        return np.array(drawing)[..., None]
    return np.array(drawing.convert("RGBA" if "A" in drawing.mode else "RGB"))


def to_png(picture: Any) -> bytes:
    from PIL.Image import fromarray

    file = io.BytesIO()
    fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(file, "PNG")
    return file.getvalue()


def data_url(png: bytes, longest_side: int) -> str:
    """Return a PNG as a URL that holds it. A larger one is scaled down, and may become a JPEG."""
    import PIL.Image

    image, kind = PIL.Image.open(io.BytesIO(png), formats=["PNG"]), "png"
    image.thumbnail((longest_side, longest_side))
    file = io.BytesIO()
    image.save(file, kind)
    if file.tell() > _LARGEST_EMBEDDED_PNG:
        file, kind = io.BytesIO(), "jpeg"
        image.convert("RGB").save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
