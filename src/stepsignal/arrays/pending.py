"""The forms that a value takes between being recorded and being delivered."""

from __future__ import annotations

from itertools import repeat
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

Fetch = Callable[[Sequence[Any]], List[Any]]
#: A copy to the host that is under way: the function that completes it, and the function that says
#: whether it is done. The second never waits, and is None if the library cannot tell.
Started = Tuple[Callable[[], List[Any]], Optional[Callable[[], bool]]]
Start = Callable[[Sequence[Any]], Started]


class UnsupportedValueError(TypeError):
    """A value cannot be recorded. The text says what it is and what to do, but not its name."""

    def named(self, name: str) -> Exception:
        """Return the error for the user, which includes the value's name."""
        return TypeError(f"cannot record {name!r}: it is {self}")


class PastLimitError(UnsupportedValueError):
    """A value is of a supported type, but is too large or too deeply nested."""

    def named(self, name: str) -> Exception:
        return ValueError(*super().named(name).args)


class Deferred:
    """A value that is known only once its window has been fetched."""

    __slots__ = ()

    shape: Sequence[int]
    nbytes: int

    def sources(self) -> Iterable[Pending]:
        """Return the arrays that must be fetched before `resolve` is called."""
        raise NotImplementedError

    def resolve(self, fetched: Fetched) -> Any:
        """Return the value on the host. Raise KeyError if one of its sources could not be read."""
        raise NotImplementedError


class Pending(Deferred):
    """A private copy of an array that is still on its device.

    Values with the same ``fetch`` are read by one call to it, which returns NumPy arrays.
    ``start`` begins that copy without waiting.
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
    """One item along an array's leading axis: a step of a loop, or one of the stacked scalars."""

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
    """All the scalars of a row in one array. Each gets an `Item` only if the row is taken apart."""

    __slots__ = ("whole",)

    def __init__(self, whole: Pending) -> None:
        self.whole = whole

    def __len__(self) -> int:
        return self.whole.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(items_of(self.whole))


class Derived(Deferred):
    """A value that ``function`` computes on the host from a list of held values."""

    __slots__ = ("function", "nbytes", "parts", "shape")

    def __init__(
        self, function: Callable[[list[Any]], Any], parts: list[Any], shape: Sequence[int]
    ) -> None:
        self.function = function
        self.parts = parts
        self.shape = shape
        self.nbytes = sum(getattr(part, "nbytes", 0) for part in parts)

    def sources(self) -> Iterable[Pending]:
        return [
            source for part in self.parts if isinstance(part, Deferred) for source in part.sources()
        ]

    def resolve(self, fetched: Fetched) -> Any:
        return self.function([fetched.value_of(part) for part in self.parts])


#: The classes of `Media` that have been instantiated. While it is empty, no window is searched
#: for media.
MEDIA_IN_USE: set[type] = set()


class Media:
    """An image or a histogram. It is never combined with others, and stays on its rank."""

    def __init__(self, source: Any) -> None:
        self.source, self.nbytes = source, 0
        MEDIA_IN_USE.add(type(self))


class PendingMedia(Derived):
    """An image or a histogram whose array is still on its device."""

    __slots__ = ()


class Replicas(Derived):
    """One number from each replica.

    If their name has no rule, floats are averaged, and of other numbers the first is taken.
    """

    __slots__ = ("count",)
    #: False until the first instance is made. Until then, no window is searched for replicas.
    are_in_use = False

    def __init__(self, parts: list[Any]) -> None:
        super().__init__(_mean_or_first, parts, ())
        self.count = len(parts)  # `give_rules` may append weights to the parts
        Replicas.are_in_use = True


def _mean_or_first(values: list[Any]) -> Any:
    return sum(values) / len(values) if isinstance(values[0], float) else values[0]


class Fetched(Dict[Pending, Any]):
    """The host's copy of each pending array."""

    def __init__(self) -> None:
        #: The items of each array that has been split along its leading axis.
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
    """Return a held value's size in bytes. It is 0 for a plain number, and for nothing else."""
    if isinstance(held, (int, float, complex)):
        return 0
    return max(1, len(held) if isinstance(held, str) else held.nbytes)
