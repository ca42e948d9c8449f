"""What can go wrong with any array, whatever it holds.

`nouns` say what each axis counts, with None to leave it alone. `sizes` are the layer's other dimensions,
any of which a port may use in place of the right one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from aligner.model.node import Rewrite
from aligner.trace.tensor import Array, Shape

Sort = Literal["order", "stride", "shift", "repeat", "drop", "sum", "sign", "curve", "digits"]
Nouns = Sequence[str | None]
_LONGEST = 1 << 16  # values; the table of indices is kept


class Slip(NamedTuple):
    sort: Sort
    text: str
    """It follows "with", as in "with its channels in reverse order"."""
    rewrite: Rewrite
    axis: int | None = None
    rare: bool = False

    @property
    def rough(self) -> bool:
        """Whether it reaches beyond the array, where the port's values are unknown."""
        return self.sort in ("shift", "stride")


def of_indices(shape: Shape, nouns: Nouns, sizes: Shape = (), blank: float = 0) -> Iterator[Slip]:
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        for sort, text, index, rare in _indices(size, sizes) if noun and size > 1 else ():
            yield Slip(sort, text.format(noun), partial(_taken, axis, index, blank), axis, rare)


def of_buffer(
    size: int, flat: Rewrite, shaped: Callable[[Array, Shape], Array], blank: float = 0
) -> Iterator[Slip]:
    """Slips of one index that runs over the whole array, as it lies in memory."""

    def through(rewrite: Rewrite, x: Array) -> Array:
        return shaped(rewrite(flat(x)), x.shape)

    for one in of_indices((size,), ["value"], blank=blank) if size <= _LONGEST else ():
        yield one._replace(rewrite=partial(through, one.rewrite), axis=1, rare=True)


def of_strides(
    shape: Shape, nouns: Nouns, order: Sequence[int], sizes: Shape, written: bool = False
) -> Iterator[Slip]:
    """The array is read, or written, with wrong steps through memory. Its axes lie there in this `order`."""
    order = [axis for axis in order if shape[axis] > 1]
    stored = tuple(shape[axis] for axis in order)
    right = _strides(stored)

    def misplaced(strides: Shape, x: Array) -> Array:
        held = x.transpose(*(axis for axis in range(x.ndim) if axis not in order), *order)
        index = sum(grid * step for grid, step in zip(np.indices(stored, sparse=True), strides, strict=True))
        if written:
            flat = np.zeros(x.size + 1, x.dtype)
            flat.put(index, held, mode="clip")
        moved = flat[:-1] if written else held.reshape(-1).take(index, mode="clip")
        return np.asarray(moved.reshape(stored).transpose(np.argsort(order)).reshape(x.shape))

    wrong: dict[Shape, int] = {}
    for place, step in enumerate(right[:-1]):
        inner = stored[place + 1 :]
        others = [step + 1, step - 1, *(step + -step % n for n in (4, 8, 16))]
        others += [step // size * other for size in inner for other in (1, *sizes)]
        wrong |= {(*right[:place], other, *right[place + 1 :]): place for other in others}
        for other in (inner[0] + 1, inner[0] - 1, inner[0] + 2, *sizes):
            wrong.setdefault(_strides((*stored[: place + 1], other, *inner[1:])), place)
    for strides, place in wrong.items():
        if strides != right and (noun := nouns[order[place]]):
            text = f"a step of {strides[place]:,} from {noun} to {noun}, not {right[place]:,}"
            yield Slip("stride", text, partial(misplaced, strides), order[place], rare=True)


def of_orders(shape: Shape, nouns: Nouns) -> Iterator[Slip]:
    """The array lies with its axes in one order, and is used in another."""

    def laid(order: Shape, x: Array) -> Array:
        return x.transpose(order).reshape(shape)

    def taken(order: Shape, x: Array) -> Array:
        return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    axes = [axis for axis, noun in enumerate(nouns) if noun and shape[axis] > 1]
    for moved in list(itertools.permutations(axes))[1:]:
        order = (*(axis for axis in range(len(shape)) if axis not in axes), *moved)
        names = ", then ".join(f"{nouns[axis]}s" for axis in moved)
        yield Slip("order", f"its values stored by {names}", partial(laid, order), moved[0], rare=True)
        yield Slip("order", f"its values taken by {names}", partial(taken, order), moved[0], rare=True)


def of_values() -> Iterator[Slip]:
    yield Slip("sign", "the sign reversed", np.negative)
    yield Slip("curve", "the sign dropped", np.abs)
    yield Slip("curve", "negative values set to 0", partial(np.maximum, 0))
    yield Slip("curve", "each value squared", np.square)
    yield Slip("curve", "the root of each value", lambda x: np.sqrt(np.abs(x)))
    for low in (-1, 0):
        yield Slip("curve", f"values clipped to {low}..1", partial(np.clip, a_min=low, a_max=1), rare=True)
    yield Slip("digits", "values cut to whole numbers", np.trunc)
    for decimals in range(5):
        yield Slip("digits", f"values rounded to {decimals} decimals", partial(_rounded, decimals), rare=True)


def running(shape: Shape, nouns: Nouns) -> Iterator[Slip]:
    """A sum or a maximum that is never reset."""
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        for what, function in (("sum", np.add), ("maximum", np.maximum)) if noun and size > 1 else ():
            text = f"a {what} that runs on from {noun} to {noun}"
            yield Slip("sum", text, partial(function.accumulate, axis=axis), axis)


def _rounded(decimals: int, x: Array) -> Array:
    return x.round(decimals)


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=16)
def _indices(size: int, sizes: Shape) -> list[tuple[Sort, str, Array, bool]]:
    """Where each place takes its value from, with -1 for nowhere; and whether the slip is rare."""
    at, half = np.arange(size, dtype=np.int32), size // 2
    usual: list[tuple[Sort, str, Array]] = [
        ("order", "its {}s in reverse order", at[::-1]),
        ("order", "the two halves of its {}s swapped", np.roll(at, half)),
        ("shift", "each {} taken from the next one", np.where(at + 1 < size, at + 1, -1)),
        ("shift", "each {} taken from the one before", at - 1),
        ("repeat", "the first {} in place of every other", 0 * at),
        ("repeat", "the last {} in place of every other", 0 * at + size - 1),
        ("drop", "only its first {}", np.where(at == 0, at, -1)),
        ("drop", "only its last {}", np.where(at == size - 1, at, -1)),
        ("drop", "its first {} left out", np.where(at > 0, at, -1)),
        ("drop", "its last {} left out", np.where(at < size - 1, at, -1)),
    ]
    rare: list[tuple[Sort, str, Array]] = [
        ("shift", "each {} taken from the next one, and the last from the first", np.roll(at, -1)),
        ("shift", "each {} taken from the one before, and the first from the last", np.roll(at, 1)),
        ("repeat", "each of its first {}s twice", at // 2),
        ("stride", "a step of two from each {} to the next", 2 * at % size),
        ("drop", "only its odd {}s", np.where(at % 2, at, -1)),
        ("drop", "its first and last {} left out", np.where(at % (size - 1), at, -1)),
        ("repeat", "each even {} in place of the odd one after it", at & ~1),
    ]
    for n in (2, -2, 3, -3, 4, -4) if size > 4 else ():
        rare.append(("order", f"its {{}}s rotated by {n}", np.roll(at, n)))
    for n in (n for few in (2, 3, 4, 8) if size % few == 0 for n in (few, size // few)):
        rare.append(("order", f"its {{}}s interleaved in {n} groups", at.reshape(n, -1).T.ravel()))
    for n in (2, 4, 8):
        rare.append(
            ("order", f"its {{}}s reversed in runs of {n}", np.where(at < size - size % n, at ^ (n - 1), at))
        )
        rare.append(("drop", f"the last of every {n} {{}}s left out", np.where(at % n < n - 1, at, -1)))
    for n in filter(None, (half, size // 3, size // 4, 3 * size // 4, *sizes)):
        rare.append(("drop", f"only its first {n} {{}}s", np.where(at < n, at, -1)))
    for n in filter(None, (half, size // 3, size // 4, 4, 8, 16, 64, 256, *sizes)):
        rare.append(("repeat", f"its first {n} {{}}s over and over", at % n))
    ways = [(*way, False) for way in usual] + [(*way, True) for way in rare]
    distinct: dict[bytes, tuple[Sort, str, Array, bool]] = {}
    for way in ways:
        distinct.setdefault(way[2].tobytes(), way)
    distinct.pop(at.tobytes(), None)
    return list(distinct.values())


def _taken(axis: int, index: Array, blank: float, x: Array) -> Array:
    taken = x.take(index, axis)
    np.moveaxis(taken, axis, 0)[index < 0] = blank
    return taken
