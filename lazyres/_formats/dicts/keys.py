"""Finding keys in a file as a dict would find them.

Neither `hash` nor a pickle can do it: hashes differ between processes, and equal keys, such as 1
and 1.0, pickle differently. So the file indexes each key by an *index key*, of one of two kinds:

- For a key of a built-in type, its *canonical bytes*, which are equal exactly when the keys are.
- For a *custom* key, which has an `__eq__` of its own, a *fallback hash* of its pickle. A match is
  then confirmed with `==`.

Both are part of the converted file's format. An index key starts with a byte that occurs nowhere
else in any index key: FF for a `str`, FE for other canonical bytes, FD for a fallback hash. So none
is the tail of another, which matters because a lookup matches a record with `endswith`.
"""

import io
import pickle
import zlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from lazyres._formats.dicts import values

#: The first byte of a stored key that equals only itself, as NaN does.
UNIQUE = 0xFC
# The first byte of a stored `str`, which is stored as its canonical bytes.
_TEXT = 0xFF

# Decimal("1e999999999") is short, but its digits are not.
_LARGEST_EXPONENT = 400


class _NotCanonical(Exception):
    """The key, or a part of it, has an equality of its own."""


def canonical(key: Any) -> bytes | None:
    """Return the key's canonical bytes, or None for a custom key."""
    try:
        encode = _ENCODERS.get(type(key)) or _inherited_encoder(type(key))
        if encode is _text:
            return b"\xff" + str.encode(key, "utf-8", "surrogatepass")
        return b"\xfe" + encode(key)
    except _NotCanonical:
        return None


def fallback_hash(key: object) -> bytes | None:
    """Return a custom key's index key. Equal keys usually get the same one, but not always."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 3)
    pickler.fast = True  # no memo, which would tell equal parts from identical ones
    try:
        pickler.dump(key)
    except Exception:
        return None
    # A spawned worker knows the main script under another name.
    pickled = buffer.getvalue().replace(b"__mp_main__", b"__main__")
    return b"\xfd%x" % zlib.crc32(pickled)


def dump(key: object) -> tuple[bytes, bytes, bool]:
    """Return the key as it is stored, its index key or b"", and whether it is a custom key.

    This runs for each entry of a conversion, where a named tuple would be too slow.
    """
    index_key = canonical(key)
    if index_key is not None:
        stored = index_key if type(key) is str else values.dump(key)
        return stored, index_key, False
    stored = values.dump(key)
    equals_its_copy = values.load(stored) in {key}
    if equals_its_copy:
        return stored, fallback_hash(key) or b"", True
    return bytes([UNIQUE]) + stored, b"", True


def load(stored: bytes) -> Any:
    if stored[0] == _TEXT:
        return stored[1:].decode("utf-8", "surrogatepass")
    if stored[0] == UNIQUE:
        return values.load(stored[1:])
    return values.load(stored)


# The encoders call the base types' methods, as in `str.encode(key)`, since a key may be of a
# subclass that overrides them.


def _encode_part(key: object) -> bytes:
    encode = _ENCODERS.get(type(key)) or _inherited_encoder(type(key))
    return encode(key)


def _text(key: str) -> bytes:
    encoded = str.encode(key, "utf-8", "surrogatepass")
    return b"s%x:%b" % (len(encoded), encoded)


def _bytes(key: bytes) -> bytes:
    return b"x:" + bytes.hex(key).encode()


def _integer(key: int) -> bytes:
    return b"%x" % key


def _ratio(key: float | Fraction | Decimal) -> bytes:
    try:
        numerator, denominator = key.as_integer_ratio()
    except OverflowError:  # an infinity
        return b"inf" if key > 0 else b"-inf"
    except ValueError:  # NaN
        raise _NotCanonical from None
    if denominator == 1:
        return b"%x" % numerator
    return b"%x/%x" % (numerator, denominator)


def _decimal(key: Decimal) -> bytes:
    if abs(key.adjusted()) > _LARGEST_EXPONENT:
        raise _NotCanonical
    return _ratio(key)


def _complex(key: complex) -> bytes:
    if key.imag == 0:
        return _ratio(key.real)
    return b"%bj%b" % (_ratio(key.real), _ratio(key.imag))


def _tuple(key: tuple[object, ...]) -> bytes:
    return b"(%b)" % b",".join(map(_encode_part, tuple.__iter__(key)))


def _frozenset(key: frozenset[object]) -> bytes:
    return b"{%b}" % b",".join(sorted(map(_encode_part, frozenset.__iter__(key))))


_ENCODERS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"none",
    np.bool_: lambda key: b"1" if key else b"0",
    **dict.fromkeys([str, np.str_], _text),
    **dict.fromkeys([bytes, np.bytes_], _bytes),
    **dict.fromkeys([int, bool, *(np.dtype(code).type for code in "bBhHiIlLqQ")], _integer),
    **dict.fromkeys([float, Fraction, np.float16, np.float32, np.float64], _ratio),
    **dict.fromkeys([complex, np.complex64, np.complex128], _complex),
    Decimal: _decimal,
    tuple: _tuple,
    frozenset: _frozenset,
}


def _inherited_encoder(kind: type) -> Callable[[Any], bytes]:
    """Return the encoder of the base that a subclass, such as an IntEnum, compares like."""
    for base in kind.__mro__:
        if base in _ENCODERS and kind.__eq__ is base.__eq__ and kind.__hash__ is base.__hash__:
            return _ENCODERS[base]
    raise _NotCanonical
