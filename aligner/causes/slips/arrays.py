"""What can go wrong with any array, whatever it holds."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from aligner.model.node import Rewrite
from aligner.trace.tensor import Array, Shape

Sort = Literal["order", "shift", "repeat", "drop", "sum", "sign", "curve", "digits"]


class Slip(NamedTuple):
    sort: Sort
    text: str
    """It follows "with", as in "with its channels in reverse order"."""
    rewrite: Rewrite
    axis: int | None = None

    @property
    def rough(self) -> bool:
        """Whether it reads beyond the array, where the port's values are unknown."""
        return self.sort == "shift" or "stride" in self.text


def of_indices(shape: Shape, nouns: Sequence[str | None], blank: float = 0) -> Iterator[Slip]:
    """`nouns` says what each axis counts, or has None to leave it alone."""
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        if noun and size > 1:
            for sort, text, index in _indices(size):
                yield Slip(sort, text.format(noun), partial(_taken, axis, index, blank), axis)


def of_strides(shape: Shape, nouns: Sequence[str | None], order: Sequence[int]) -> Iterator[Slip]:
    """One axis steps through memory by a wrong amount. The axes lie there in this `order`."""
    stored = tuple(shape[axis] for axis in order)

    def misread(place: int, error: int, x: Array) -> Array:
        steps = np.arange(stored[place]).reshape(-1, *(1,) * (len(stored) - place - 1))
        index = np.arange(x.size).reshape(stored) + error * steps
        return np.asarray(
            x.transpose(order).reshape(-1).take(index, mode="clip").transpose(np.argsort(order))
        )

    for place, axis in enumerate(order):
        if nouns[axis] and stored[place] > 1 and math.prod(stored[place + 1 :]) > 2:
            for error in (1, -1):
                text = f"a stride from {nouns[axis]} to {nouns[axis]} that is off by {error:+d}"
                yield Slip("order", text, partial(misread, place, error), axis)


def of_values() -> Iterator[Slip]:
    yield Slip("sign", "the sign reversed", np.negative)
    yield Slip("curve", "the sign dropped", np.abs)
    yield Slip("curve", "negative values set to 0", partial(np.maximum, 0))
    yield Slip("curve", "each value squared", np.square)
    for low in (-1, 0):
        yield Slip("curve", f"values clipped to {low}..1", partial(np.clip, a_min=low, a_max=1))
    yield Slip("digits", "values cut to whole numbers", np.trunc)
    for decimals in range(5):
        yield Slip("digits", f"values rounded to {decimals} decimals", partial(np.round, decimals=decimals))


def running_sums(shape: Shape, nouns: Sequence[str | None]) -> Iterator[Slip]:
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        if noun and size > 1:
            text = f"each {noun} added to the one before it"
            yield Slip("sum", text, partial(np.cumsum, axis=axis), axis)


@cache
def _indices(size: int) -> list[tuple[Sort, str, Array]]:
    """Where each place takes its value from; -1 for nowhere."""
    at, half = np.arange(size), size // 2
    groups = [n for few in (2, 3, 4, 8) if size % few == 0 for n in (few, size // few)]
    ways: list[tuple[Sort, str, Array]] = [
        ("order", "its {}s in reverse order", at[::-1]),
        ("order", "its {}s swapped in pairs", np.minimum(at ^ 1, size - 1)),
        ("order", "the two halves of its {}s swapped", np.roll(at, half)),
        *(("order", f"its {{}}s interleaved in {n} groups", at.reshape(n, -1).T.ravel()) for n in groups),
        ("shift", "each {} taken from the next one", np.where(at + 1 < size, at + 1, -1)),
        ("shift", "each {} taken from the one before", at - 1),
        ("shift", "each {} taken from the next one, and the last from the first", np.roll(at, -1)),
        ("shift", "each {} taken from the one before, and the first from the last", np.roll(at, 1)),
        ("repeat", "the first {} in place of every other", 0 * at),
        ("repeat", "the last {} in place of every other", 0 * at + size - 1),
        ("repeat", "the first half of its {}s twice", at % half),
        ("repeat", "each of its first {}s twice", at // 2),
        ("repeat", "each even {} in place of the odd one after it", at & ~1),
        ("drop", "only its first {}", np.where(at == 0, at, -1)),
        ("drop", "only its last {}", np.where(at == size - 1, at, -1)),
        ("drop", "its first {} left out", np.where(at > 0, at, -1)),
        ("drop", "its last {} left out", np.where(at < size - 1, at, -1)),
        ("drop", "only the first half of its {}s", np.where(at < half, at, -1)),
        ("drop", "only its even {}s", np.where(at % 2 == 0, at, -1)),
    ]
    distinct = {way[2].tobytes(): way for way in reversed(ways) if not np.array_equal(way[2], at)}
    return list(distinct.values())[::-1]


def _taken(axis: int, index: Array, blank: float, x: Array) -> Array:
    taken = x.take(index, axis)
    np.moveaxis(taken, axis, 0)[index < 0] = blank
    return taken
