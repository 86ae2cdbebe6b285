"""GGUF's numbers, strings and arrays, read from a header whose length is not known beforehand."""

import struct
from collections.abc import Callable
from typing import Any

from preheat._formats import rules
from preheat._formats.rules import damaged, quote
from preheat._formats.sniff import SNIFF_SIZE, prefix

# Metadata types, by number: the struct code of each fixed-size one, and the others.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
UINT32, STRING, _ARRAY = 4, 8, 9

U64 = struct.Struct("<Q")
_MAX_KEPT_ITEMS = 1024  # longer arrays are vocabularies, which no load needs
_MAX_NESTING = 8  # llama.cpp itself reads no array of arrays

# Low guesses of what is still to come, so that with the margin a read is at most 25% too long.
_GUESS_TENSOR = 52
_GUESS_STRING = 10
_GUESS_STRING_MOST = 16  # a vocabulary's first tokens can be far longer than the rest
_MARGIN = 1.2


class Reader:
    """A cursor over the file's first bytes, which asks for more as it runs out."""

    def __init__(self, path: str, size: int, need: Callable[[int], bytes]) -> None:
        self.path, self.size, self.need = path, size, need
        self.data = prefix(path, need, min(size, SNIFF_SIZE))
        self.position = 0
        self.tensors_left = 0

    def expect(self, end: int) -> None:
        """Refuse a header that cannot reach `end`, before any of it is fetched."""
        rules.check_header_size(self.path, end)
        if end > self.size:
            raise rules.truncated(self.path, self.size, end, at_least=True)

    def reach(self, end: int, ahead: int = 0) -> None:
        self.expect(end)
        if end > len(self.data):
            guess = end + ahead + self.tensors_left * _GUESS_TENSOR
            self.data = prefix(self.path, self.need, min(self.size, int(guess * _MARGIN)))

    def take(self, count: int) -> int:
        """Step over `count` bytes, and return where they start."""
        start = self.position
        self.position += count
        if self.position > len(self.data):
            self.reach(self.position)
        return start

    def unpack(self, codes: str) -> tuple[Any, ...]:
        codes = "<" + codes
        start = self.take(struct.calcsize(codes))
        return struct.unpack_from(codes, self.data, start)

    def text(self, errors: str = "strict") -> str:
        start = self.take(self.unpack("Q")[0])
        try:
            return str(self.data[start : self.position], "utf-8", errors)
        except UnicodeDecodeError:
            raise damaged(self.path, f"the name at byte {start:,} is not UTF-8") from None

    def value(self, key: str, kind: int, depth: int = 0) -> Any:
        """The next value, or None for an array that is too long to keep."""
        if kind == STRING:
            return self.text("replace")
        if kind != _ARRAY:
            return self.unpack(self._code(key, kind))[0]
        if depth == _MAX_NESTING:
            raise damaged(self.path, f"the arrays of {quote(key)} nest too deeply")
        kind, count = self.unpack("IQ")
        keep = count <= _MAX_KEPT_ITEMS
        if kind not in (STRING, _ARRAY):
            code = self._code(key, kind)
            if keep:
                return list(self.unpack(f"{count}{code}"))
            self.take(count * struct.calcsize("<" + code))
            return None
        self.expect(self.position + count * 8)
        if keep:
            items = [self.value(key, kind, depth + 1) for _ in range(count)]
            return None if None in items else items
        if kind == STRING:
            self._skip_strings(count)
        else:
            for _ in range(count):
                self.value(key, kind, depth + 1)
        return None

    def _code(self, key: str, kind: int) -> str:
        if kind not in _CODES:
            raise damaged(self.path, f"the key {quote(key)} has the unknown type {kind}")
        return _CODES[kind]

    def _skip_strings(self, count: int) -> None:
        start = position = self.position
        length_at, done = U64.unpack_from, 0
        while done < count:
            data = self.data
            try:
                for done in range(done, count):  # noqa: B007, B020 (it goes on where it ran out)
                    position += 8 + length_at(data, position)[0]
                done = count
            except (struct.error, OverflowError):
                left = count - done
                self.expect(position + left * 8)
                mean = (position - start) // done if done >= 256 else _GUESS_STRING
                self.reach(position + 8, left * min(mean, _GUESS_STRING_MOST))
        self.take(position - start)
