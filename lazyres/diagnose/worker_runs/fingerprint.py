"""A sample as short digests, one for each of its parts, that are the same in any process.

Parts are kept apart so that a label can still be compared when the image beside it is augmented.
"""

import hashlib
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

from lazyres.retrofit.objects import ATOMS

Fingerprint = dict[str, str]

_PARTS = 32  # a longer sequence is one part
_DEPTH = 24


class Fingerprinter:
    def __init__(self) -> None:
        #: Bytes of arrays and tensors seen, which a loader passes through shared memory.
        self.array_bytes = 0
        #: Objects seen that are not plain data, and may not survive the trip from a worker.
        self.objects: list[Any] = []
        self._known: dict[int, tuple[Any, str]] = {}

    def parts(self, sample: Any, path: str = "", depth: int = 3) -> Fingerprint:
        steps: dict[str, Any] = {}
        if depth and isinstance(sample, dict | list | tuple) and len(sample) <= _PARTS:
            pairs = sample.items() if isinstance(sample, dict) else enumerate(sample)
            steps = {f"[{key!r}]": item for key, item in pairs if type(key) in (str, int)}
        if not steps or len(steps) < len(sample):
            return {path: self.digest(sample)}
        self._note(sample)
        return {
            part: digest
            for step, item in steps.items()
            for part, digest in self.parts(item, path + step, depth - 1).items()
        }

    def digest(self, value: Any, depth: int = _DEPTH) -> str:
        if type(value) in (bytes, bytearray):
            return _short(value)
        if type(value) in ATOMS:
            return _short(hex(value) if type(value) is int else repr(value))  # all NaNs are equal
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            try:
                content = self._content(value, depth - 1) if depth else None
            except Exception:
                content = None  # known by its type alone
            self._known[id(value)] = value, _short(repr((type(value).__name__, content)))
        return self._known[id(value)][1]

    def _note(self, value: Any) -> None:
        if type(value) not in (dict, list, tuple, set, frozenset):
            self.objects.append(value)

    def _content(self, value: Any, depth: int) -> Any:
        numpy, torch = sys.modules["numpy"], sys.modules["torch"]
        if isinstance(value, torch.Tensor):
            if value.requires_grad and not value.is_leaf:
                self._note(value)
            if value.layout != torch.strided:
                sparse = value.to_sparse_coo().coalesce()
                return self._content([sparse.indices(), sparse.values()], depth)
            dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = dense.reshape(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), self._checksum(data)
        if isinstance(value, numpy.ndarray | numpy.generic):
            array = numpy.asarray(value)
            if array.dtype.hasobject or array.dtype.names:  # pointers, or padding between fields
                return self._content(array.reshape(-1).tolist(), depth)
            return array.dtype.str, array.shape, self._checksum(array.ravel().view(numpy.uint8))
        self._note(value)
        if isinstance(value, Mapping):  # unordered, as equality has it
            return sorted((self.digest(k, depth), self.digest(v, depth)) for k, v in value.items())
        if isinstance(value, set | frozenset):
            return sorted(self.digest(item, depth) for item in value)
        if isinstance(value, list | tuple):
            return [self.digest(item, depth) for item in value]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__  # its module may be __main__ here and __mp_main__ there
        # Not pickle's bytes, which depend on which equal strings happen to be one object.
        _, *recipe = value.__reduce_ex__(2)
        noted = len(self.objects)
        digest = self.digest([*recipe[:2], *(list(part or ()) for part in recipe[2:4])], depth)
        del self.objects[noted:]
        return digest

    def _checksum(self, data: Any) -> int:
        self.array_bytes += data.nbytes
        return zlib.crc32(data)


def _short(data: str | bytes | bytearray) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(raw, digest_size=8).hexdigest()
