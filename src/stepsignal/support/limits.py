"""The limits that docs/formats.md states, and the phrases for their errors."""

#: The most levels of lists or mappings, or axes of an array. A window adds an axis, and NumPy 1
#: has room for 32.
DEPTH = 30
TOO_DEEP = f"nested deeper than the limit of {DEPTH} levels"

_DIGITS = 4300  # as many as Python turns into text and back
LARGEST_INTEGER = 10**_DIGITS - 1
TOO_MANY_DIGITS = f"an integer past the limit of {_DIGITS:,} digits"

LINE_BYTES = 2**28
TOO_LONG = f"longer than the limit of {LINE_BYTES >> 20} MiB"

#: The most items of an array that goes into a run file.
ARRAY_ITEMS = 2**24
TOO_MANY_ITEMS = f"past the limit of {ARRAY_ITEMS:,} items"

IMAGE_PIXELS = 2**26
CONFIG_VALUES = 100_000
