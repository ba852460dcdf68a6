"""Holds recorded values without waiting for their device, and fetches many at once.

To *hold* a value is to turn it into something that later changes to the original cannot reach: a
Python scalar, a read-only NumPy array, or a `Deferred` for a value that is still on its device.
Each library's module has a ``holder_for``, which returns the function that holds values of a given
type, or None if it does not know the type.
"""
