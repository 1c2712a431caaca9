"""Finding keys in a file as a dict would find them.

Neither `hash` nor a pickle can do it: hashes differ between processes, and equal keys, such as 1
and 1.0, pickle differently. So a key of a built-in kind gets a *name*: bytes that are equal exactly
when the keys are. Any other key is filed under a *guess*, and confirmed with its own `==`.

Names and guesses are part of the cache file's format. Each starts with a byte that occurs nowhere
else in it, so that none is the tail of another.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from lazyres.fields.pickles import values

#: The first byte of a stored key that is text, and of one that no copy of it equals.
TEXT, UNIQUE = 0xFF, 0xFC

# Decimal("1e999999999") is short, but its digits are not.
_LARGEST_EXPONENT = 400


class _Unnamed(Exception):
    """The key, or a part of it, has an equality of its own."""


def name_of(key: Any) -> bytes | None:
    """The key's name, or None if it has none."""
    try:
        spell = _SPELLINGS.get(type(key)) or _inherited_spelling(type(key))
        if spell is _text:
            return b"\xff" + str.encode(key, "utf-8", "surrogatepass")
        return b"\xfe" + spell(key)
    except _Unnamed:
        return None


def guess_name(key: Any) -> bytes | None:
    """Where a key without a name is filed. Equal keys usually get the same guess, not always."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 3)
    pickler.fast = True  # no memo, which would tell equal parts from identical ones
    try:
        pickler.dump(key)
    except Exception:
        return None
    # A spawned worker knows the main script under another name.
    return b"\xfd%x" % zlib.crc32(buffer.getvalue().replace(b"__mp_main__", b"__main__"))


def dump(key: Any) -> tuple[bytes, bytes, bool]:
    """The key as it is stored, what it is filed under if anything, and whether that is a name."""
    name = name_of(key)
    if name:
        return (name if type(key) is str else values.dump(key)), name, True
    stored = values.dump(key)
    if values.load(stored) in {key}:
        return stored, guess_name(key) or b"", False
    return bytes([UNIQUE]) + stored, b"", False


def load(stored: bytes) -> Any:
    if stored[0] == TEXT:
        return stored[1:].decode("utf-8", "surrogatepass")
    return values.load(stored[1:] if stored[0] == UNIQUE else stored)


def _spell(key: Any) -> bytes:
    return (_SPELLINGS.get(type(key)) or _inherited_spelling(type(key)))(key)


def _text(key: str) -> bytes:
    encoded = str.encode(key, "utf-8", "surrogatepass")
    return b"s%x:%b" % (len(encoded), encoded)


def _bytes(key: bytes) -> bytes:
    return b"x:" + bytes.hex(key).encode()


def _integer(key: Any) -> bytes:
    return b"%x" % key


def _ratio(key: Any) -> bytes:
    try:
        numerator, denominator = key.as_integer_ratio()
    except OverflowError:
        return b"inf" if key > 0 else b"-inf"
    except ValueError:  # NaN
        raise _Unnamed from None
    return b"%x" % numerator if denominator == 1 else b"%x/%x" % (numerator, denominator)


def _decimal(key: Decimal) -> bytes:
    if abs(key.adjusted()) > _LARGEST_EXPONENT:
        raise _Unnamed
    return _ratio(key)


def _complex(key: Any) -> bytes:
    return b"%bj%b" % (_ratio(key.real), _ratio(key.imag)) if key.imag else _ratio(key.real)


def _tuple(key: tuple[Any, ...]) -> bytes:
    return b"(%b)" % b",".join(map(_spell, tuple.__iter__(key)))


def _frozenset(key: frozenset[Any]) -> bytes:
    return b"{%b}" % b",".join(sorted(map(_spell, frozenset.__iter__(key))))


_SPELLINGS: dict[type, Callable[[Any], bytes]] = {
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


def _inherited_spelling(kind: Any) -> Callable[[Any], bytes]:
    """A subclass, such as a named tuple or an IntEnum, is spelled as the base it compares like."""
    for base in kind.__mro__:
        if base in _SPELLINGS and kind.__eq__ is base.__eq__ and kind.__hash__ is base.__hash__:
            return _SPELLINGS[base]
    raise _Unnamed
