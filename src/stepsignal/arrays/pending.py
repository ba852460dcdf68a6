"""What a value looks like between being recorded and being delivered."""

from __future__ import annotations

from itertools import repeat
from typing import Any, Callable, Dict, Iterable, Iterator, List, Sequence

Fetch = Callable[[Sequence[Any]], List[Any]]
Start = Callable[[Sequence[Any]], Callable[[], List[Any]]]


class UnsupportedValueError(TypeError):
    """Says what a value is and what to do; the caller adds the value's name."""

    def named(self, name: str) -> Exception:
        return TypeError(f"cannot record {name!r}: it is {self}")


class PastLimitError(UnsupportedValueError):
    """Its type is fine, and its size is not."""

    def named(self, name: str) -> Exception:
        return ValueError(*super().named(name).args)


class Deferred:
    """A value that is known only once its window has been fetched."""

    __slots__ = ()

    shape: Sequence[int]
    nbytes: int

    def sources(self) -> Iterable[Pending]:
        raise NotImplementedError

    def resolve(self, fetched: Fetched) -> Any:
        """Raises KeyError if one of its sources could not be read."""
        raise NotImplementedError


class Pending(Deferred):
    """A private copy of an array that is still on its device.

    Values with the same ``fetch`` are read by one call to it, which returns NumPy arrays.
    ``start`` begins that copy without waiting, and returns the function that completes it.
    """

    __slots__ = ("array", "fetch", "nbytes", "shape", "start")

    def __init__(
        self,
        array: Any,
        shape: Sequence[int],
        nbytes: int,
        fetch: Fetch,
        start: Start | None = None,
    ) -> None:
        self.array = array
        self.shape = shape
        self.nbytes = nbytes
        self.fetch = fetch
        self.start = start

    def sources(self) -> Iterable[Pending]:
        return (self,)

    def resolve(self, fetched: Fetched) -> Any:
        return fetched[self]


class Item(Deferred):
    """One along a leading axis: a step of a loop, or one of the scalars that were stacked."""

    __slots__ = ("index", "whole")

    def __init__(self, whole: Deferred, index: int) -> None:
        self.whole = whole
        self.index = index

    @property
    def shape(self) -> Sequence[int]:  # type: ignore[override]
        return self.whole.shape[1:]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.whole.nbytes // self.whole.shape[0]

    def sources(self) -> Iterable[Pending]:
        return self.whole.sources()

    def resolve(self, fetched: Fetched) -> Any:
        items = fetched.split.get(self.whole)
        if items is None:
            items = fetched.split[self.whole] = items_of(self.whole.resolve(fetched))
        return items[self.index]


class Stacked:
    """A whole row's scalars in one array. They become items only if the row is taken apart."""

    __slots__ = ("whole",)

    def __init__(self, whole: Pending) -> None:
        self.whole = whole

    def __len__(self) -> int:
        return self.whole.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(items_of(self.whole))


class Derived(Deferred):
    """``function`` of a list of held values, worked out on the host."""

    __slots__ = ("function", "nbytes", "parts", "shape")

    def __init__(
        self, function: Callable[[list[Any]], Any], parts: list[Any], shape: Sequence[int]
    ) -> None:
        self.function = function
        self.parts = parts
        self.shape = shape
        self.nbytes = sum(getattr(part, "nbytes", 0) for part in parts)

    def sources(self) -> Iterable[Pending]:
        return [one for part in self.parts if isinstance(part, Deferred) for one in part.sources()]

    def resolve(self, fetched: Fetched) -> Any:
        return self.function([fetched.value_of(part) for part in self.parts])


#: While it is empty, no window is searched for them.
MEDIA_IN_USE: set[type] = set()


class Media:
    """An image or a histogram. It is never combined, and stays on its rank."""

    def __init__(self, source: Any) -> None:
        self.source, self.nbytes = source, 0
        MEDIA_IN_USE.add(type(self))


class PendingMedia(Derived):
    __slots__ = ()


class Replicas(Derived):
    """A number from each replica. Without a rule, floats give their mean, and others the first."""

    __slots__ = ("count",)
    #: Until there is one, no window is searched for them.
    are_in_use = False

    def __init__(self, parts: list[Any]) -> None:
        super().__init__(_mean_or_first, parts, ())
        self.count = len(parts)  # weights may follow them
        Replicas.are_in_use = True


def _mean_or_first(values: list[Any]) -> Any:
    return sum(values) / len(values) if isinstance(values[0], float) else values[0]


class Fetched(Dict[Pending, Any]):
    """The host's copy of each pending array."""

    def __init__(self) -> None:
        self.split: dict[Deferred, list[Any]] = {}

    def value_of(self, held: Any) -> Any:
        return held.resolve(self) if isinstance(held, Deferred) else held


def items_of(held: Any) -> list[Any]:
    """Split a held array along its leading axis."""
    if isinstance(held, Deferred):
        return list(map(Item, repeat(held), range(held.shape[0])))
    return list(held.tolist() if held.ndim == 1 else held)


def shape_of(held: Any) -> tuple[int, ...]:
    return tuple(getattr(held, "shape", ()))


def size_of(held: Any) -> int:
    """0 for a plain number, and for nothing else."""
    if isinstance(held, (int, float, complex)):
        return 0
    return max(1, len(held) if isinstance(held, str) else held.nbytes)
