"""One payload told as its difference from another, so that a value that grows costs only what it gained.

A delta is a list of pieces: new bytes, or a stretch of the base. The stretches keep their order and never overlap. So
two deltas merge into one that is no longer than both, and a chain is read without building the values in between.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

Piece = bytes | tuple[int, int]  # New bytes, or the start and length of a stretch of the base.

PROBE_BYTES = 32
MAX_PIECES = 128  # Each can cost a search through the payload.


def difference(base: bytes, content: bytes) -> list[Piece]:
    """Greedy: follow both while they agree, then look for the place where the base turns up again."""
    pieces: list[Piece] = []
    old = new = 0
    while len(pieces) < MAX_PIECES and (stretch := _next_stretch(base, old, content, new)):
        start, at, length = stretch
        if at > new:
            pieces.append(content[new:at])
        pieces.append((start, length))
        old, new = start + length, at + length
    return [*pieces, content[new:]] if new < len(content) else pieces


def restore(whole: bytes, deltas: Sequence[list[Piece]]) -> bytes:
    """Apply the deltas, oldest first. Merging them in pairs keeps a long chain from costing its square."""
    layers: list[list[Piece]] = [[whole], *deltas]
    while len(layers) > 1:
        odd = layers[-1:] if len(layers) % 2 else []
        layers = [*map(_merged, layers[::2], layers[1::2]), *odd]
    return b"".join(piece for piece in layers[0] if isinstance(piece, bytes))


def _next_stretch(base: bytes, old: int, content: bytes, new: int) -> tuple[int, int, int] | None:
    """The next stretch that they share beyond `old` and `new`: where it starts in each, and its length."""
    skip = 0
    while True:
        start = old + skip
        if len(probe := base[start : start + PROBE_BYTES]) < PROBE_BYTES:
            return None
        # In repetitive data, the same offset is a better guess than the first occurrence.
        if content.startswith(probe, at := new + skip) or (skip and (at := content.find(probe, new)) >= 0):
            break
        skip = 4 * skip or 8
    view = memoryview(base)
    before = _reach(lambda near, far: content.endswith(view[start - far : start - near], new, at - near), skip)
    after = _reach(lambda near, far: content.startswith(view[start + near : start + far], at + near), len(base) - start)
    return start - before, at - before, before + after


def _reach(agree: Callable[[int, int], bool], most: int) -> int:
    """How many bytes agree. A bisection that never compares again what has matched."""
    known = 0
    while known < most:
        middle = (known + most + 1) // 2
        known, most = (middle, most) if agree(known, middle) else (known, middle - 1)
    return known


def _merged(older: list[Piece], newer: list[Piece]) -> list[Piece]:
    """`newer`, told in terms of the base of `older`. What damage has put out of range is left out."""
    edges = [0, *accumulate(len(piece) if isinstance(piece, bytes) else piece[1] for piece in older)]
    pieces: list[Piece] = []
    for piece in newer:
        if isinstance(piece, bytes):
            pieces.append(piece)
            continue
        start, stop = max(piece[0], 0), piece[0] + piece[1]
        index = bisect_right(edges, start) - 1
        while index < len(older) and edges[index] < stop:
            source, offset = older[index], edges[index]
            low, high = max(start, offset) - offset, min(stop, edges[index + 1]) - offset
            pieces.append(source[low:high] if isinstance(source, bytes) else (source[0] + low, high - low))
            index += 1
    return pieces
