"""Short, stable names for plain data."""

import hashlib


def digest(plain_data: object) -> str:
    """A hash of `repr(plain_data)`, the same in every process.

    Profiles store these as keys. A named tuple has another `repr` than a tuple, and an object's
    default `repr` holds its address, so pass only plain lists, tuples, numbers and strings.
    """
    return hashlib.blake2b(repr(plain_data).encode(), digest_size=16).hexdigest()
