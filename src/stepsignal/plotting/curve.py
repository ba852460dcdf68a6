"""Thins a curve of any length to a limited number of points, without losing its spikes."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

_LARGEST_DRAWN = 1e300  # so that an axis has a finite range


def is_drawable(values: Any) -> Any:
    """Return which values are finite, and small enough to scale an axis by."""
    with np.errstate(invalid="ignore"):
        return np.abs(values) < _LARGEST_DRAWN


def as_floats(numbers: Sequence[float]) -> Any:
    """Return an array of the numbers, with infinity for an integer that no float can hold."""
    return np.array([np.inf if abs(one) > _LARGEST_DRAWN else one for one in numbers], float)


class Points(NamedTuple):
    """Arrays with an item for each point of a curve."""

    #: How many values came before the point's own.
    numbers: Any
    values: Any
    #: The point's place on each of the x-axes, as a row.
    places: Any
    #: One point of each bucket has the sum and the count of all the bucket's drawable values, and
    #: the others have 0. They allow smoothing a curve after it has been thinned.
    sums: Any
    counts: Any

    def where(self, chosen: Any) -> Points:
        indices = np.flatnonzero(chosen)
        return Points(*(array.take(indices, axis=0) for array in self))


class Curve:
    """Groups consecutive values into buckets, and keeps the lowest and the highest of each.

    It also keeps the first value of a bucket that cannot be drawn, and the curve's two ends. When
    there are more than ``most_buckets``, their width doubles.
    """

    def __init__(self, most_buckets: int) -> None:
        self.count = 0
        self._most_buckets = most_buckets
        self._width = 1
        self._kept: list[Points] = []  # it is empty at first, and then has one item
        self._waiting: list[tuple[Any, Any]] = []
        self._thinned_count = 0

    def extend(self, values: Any, places: Any) -> None:
        """Add an array of floats, and a row of x values for each."""
        self._waiting.append((values, places))
        self.count += len(values)
        if self.count - self._thinned_count > 8 * self._most_buckets:
            self._thin()

    def shrink(self, most_buckets: int) -> None:
        """Keep no more than this many buckets from now on."""
        self._most_buckets = min(self._most_buckets, max(1, most_buckets))
        self._thin()

    def points(self, most_buckets: int | None = None) -> Points:
        """Return the kept points in order, or a copy that is thinned to ``most_buckets``."""
        self._thin()
        width = self._width_for(most_buckets or self._most_buckets)
        return self._kept[0] if width == self._width else _thinned(self._kept[0], width)

    def _width_for(self, most_buckets: int) -> int:
        width = self._width
        while self.count > width * most_buckets:
            width *= 2
        return width

    def _thin(self) -> None:
        """Add the values that are waiting to the kept points, and thin those if there is need."""
        width = self._width_for(self._most_buckets)
        if not self._waiting and width == self._width:
            return
        if self._waiting:
            values, places = map(np.concatenate, zip(*self._waiting))
            drawable = is_drawable(values)
            numbers = np.arange(self._thinned_count, self.count)
            sums = np.where(drawable, values, 0)
            self._kept.append(Points(numbers, values, places, sums, drawable.astype(np.int64)))
            self._waiting, self._thinned_count = [], self.count
        points = Points(*map(np.concatenate, zip(*self._kept)))
        self._kept, self._width = [points if width == 1 else _thinned(points, width)], width


def _thinned(points: Points, width: int) -> Points:
    buckets = points.numbers >> (width.bit_length() - 1)  # no bucket is empty
    starts = np.searchsorted(buckets, np.arange(buckets[-1] + 1))
    drawable = is_drawable(points.values)
    values = np.where(drawable, points.values, np.nan)
    is_kept = np.zeros(len(values), bool)
    is_kept[[0, -1]] = True
    lows, highs = (reduce.reduceat(values, starts)[buckets] for reduce in (np.fmin, np.fmax))
    for is_wanted in (values == lows, values == highs, ~drawable):
        wanted = np.flatnonzero(is_wanted)
        is_kept[wanted[np.diff(buckets[wanted], prepend=-1) > 0]] = True  # each bucket's first
    kept = points.where(is_kept)
    # The last drawable point that a bucket keeps gets the bucket's sum and count.
    drawn = np.flatnonzero(drawable[is_kept])
    last = drawn[np.diff(buckets[is_kept][drawn], append=len(starts)) > 0]
    for totals, own in ((kept.sums, points.sums), (kept.counts, points.counts)):
        totals[:] = 0
        totals[last] = np.add.reduceat(own, starts)[buckets[is_kept][last]]
    return kept


class MovingMean:
    """The mean of the last ``count`` drawable values, or of all while there are fewer.

    It never subtracts from a running sum, so a huge spike leaves no rounding error behind.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._recent = np.empty(0)

    def of(self, values: Any) -> Any:
        """Return the mean at each of these next values. One that cannot be drawn stays as it is."""
        drawable = is_drawable(values)
        joined = np.concatenate([self._recent, values[drawable]])
        size = max(1, min(self._count, len(joined)))
        # A mean covers the start of one block of this size, and the end of the block before it.
        blocks = np.append(joined, np.zeros(-len(joined) % size)).reshape(-1, size)
        sums = blocks.cumsum(axis=1)
        sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
        ends = np.arange(len(self._recent), len(joined))
        means = values.copy()
        means[drawable] = sums.ravel()[ends] / np.minimum(ends + 1, size)
        self._recent = joined[-size:]
        return means
