"""Images, histograms and text: values that are shown rather than plotted.

Like any other value, they stay on their device until their window is fetched.
"""

from __future__ import annotations

import re
import zlib
from functools import partial
from typing import Any, Callable

import numpy as np

from stepsignal.arrays.holders import HOLDERS
from stepsignal.arrays.pending import Deferred, Media, PendingMedia, UnsupportedValueError, shape_of
from stepsignal.arrays.pictures import (
    channel_axis,
    check_size,
    data_url,
    is_drawing,
    pixels_of,
    to_picture,
    to_png,
)
from stepsignal.arrays.transfer import Transfer
from stepsignal.rows.values import hold_value
from stepsignal.support.extras import require

_BINS = 64
_SMALLEST_SHOWN = 256  # a notebook enlarges a smaller image, up to this many pixels
_LARGEST_BINNED = 1e300  # so that the range has a finite width


class Text(str):
    """A string that dashboards show. They do not show plain strings."""

    __slots__ = ()


class Image(Media):
    """An array on any device, a Matplotlib figure or a Pillow image. A batch becomes a grid.

    Channels may come first or last. Integers from 0 to 255 and floats from 0 to 1 are shown as
    they are, and any other range is stretched from black to white.

    A shape of ``(4, height, width)`` is taken as four grey images, and NaN is black. This needs the
    extra ``images``. In a group, record images on rank 0.

    In a window, an image has ``pixels``. In the run file, it is the relative path of a PNG.
    """

    def __init__(self, array_or_figure: Any) -> None:
        require("PIL", extra="images")
        super().__init__(array_or_figure)
        #: Once the image is in a window, a uint8 array of height x width x 1, 3 or 4 channels.
        self.pixels: Any = None

    def __repr__(self) -> str:
        return "<Image>" if self.pixels is None else "<Image {1}x{0}>".format(*self.pixels.shape)

    def _repr_png_(self) -> bytes:
        """Return what a notebook shows. An array that is still on its device is fetched for it."""
        held = _hold_image(self)
        fetched, fault = Transfer([[held]]).finish()
        if fault is not None:
            raise fault
        pixels = fetched.value_of(held).pixels
        scale = max(1, _SMALLEST_SHOWN // max(pixels.shape[:2]))
        return to_png(pixels.repeat(scale, axis=0).repeat(scale, axis=1))

    def png(self) -> bytes:
        """Return the bytes of a PNG file. The image must come from a window."""
        return to_png(self.pixels)

    def as_url(self, longest_side: int) -> str:
        """Return a URL that holds the image, for a page. This is not promised to users."""
        return data_url(self.png(), longest_side)

    def file_name(self, name: str, step: int) -> str:
        """Return a file name that is valid on any system, and differs by name, step and pixels."""
        checksum = zlib.crc32(self.pixels, zlib.crc32(ascii((name, self.pixels.shape)).encode()))
        return f"{re.sub('[^A-Za-z0-9]', '_', name)[:60]}-{step:08}-{checksum:08x}.png"


class Histogram(Media):
    """How the finite numbers of an array, on any device, are spread over 64 equal bins.

    In a window, it has ``counts`` and ``edges``. In the run file, those are ``<name>/counts`` and
    ``<name>/edges``. In a group, record histograms on rank 0.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        #: Once the histogram is in a window, each bin's count and the 65 edges.
        self.counts: Any = None
        self.edges: Any = None

    def __repr__(self) -> str:
        return "<Histogram>" if self.counts is None else f"<Histogram of {self.counts.sum()}>"


def _hold_image(image: Image) -> Any:
    if image.pixels is not None:
        return image
    source = image.source
    parts = source if isinstance(source, (list, tuple)) else [source]
    if parts and all(map(is_drawing, parts)):
        return _image_of(_hold_numbers([*map(pixels_of, parts)], "an image"), axis=-1)
    shape = shape_of(parts[0]) if parts else ()
    # The shape is checked before the array is copied. A list of arrays is always a batch, even if
    # it has three items, which could be channels.
    if shape:
        axis = channel_axis(shape)
        check_size((len(parts), *shape), axis)
        if parts is source and len(shape) - (axis is not None) > 2:
            raise UnsupportedValueError("an image of a list of batches; join them into one")
    held = _hold_numbers(source, "an image")
    if not shape:
        axis = channel_axis(shape_of(held))
    return _now_or_later(partial(_image_of, axis=axis), held)


def _image_of(array: Any, axis: int | None) -> Image:
    image = Image(None)
    image.pixels = to_picture(array.real, axis)
    image.nbytes = image.pixels.nbytes
    return image


def _hold_histogram(histogram: Histogram) -> Any:
    if histogram.counts is not None:
        return histogram
    return _now_or_later(_histogram_of, _hold_numbers(histogram.source, "a histogram"))


def _histogram_of(array: Any) -> Histogram:
    numbers = np.asarray(array).real.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        numbers = numbers[np.abs(numbers) < _LARGEST_BINNED]
    low, high = (numbers.min(), numbers.max()) if numbers.size else (0, 1)
    narrowest = max(4 * _BINS * np.spacing(max(-low, high)), 1 / _LARGEST_BINNED)
    margin = max(0.5, narrowest) if high - low < narrowest else 0
    histogram = Histogram(None)
    histogram.counts, histogram.edges = np.histogram(numbers, _BINS, (low - margin, high + margin))
    histogram.counts.flags.writeable = histogram.edges.flags.writeable = False
    histogram.nbytes = histogram.counts.nbytes + histogram.edges.nbytes
    return histogram


def _hold_numbers(source: Any, what: str) -> Any:
    """Hold the array of an image or a histogram. ``what`` names the kind of media in errors."""
    try:
        held = hold_value(source)
    except UnsupportedValueError as problem:
        raise type(problem)(f"{what} of {problem}") from None
    if not isinstance(held, Deferred) and np.asarray(held).dtype.kind not in "biuf":
        raise UnsupportedValueError(f"{what} of something other than real numbers; give an array")
    return held


def _now_or_later(finish: Callable[[Any], Media], held: Any) -> Any:
    """Return ``finish(held)``, or defer that call if the array is still on its device."""
    if not isinstance(held, Deferred):
        return finish(held)
    return PendingMedia(lambda parts: finish(parts[0]), [held], ())


HOLDERS.update({Text: Text, Image: _hold_image, Histogram: _hold_histogram})
