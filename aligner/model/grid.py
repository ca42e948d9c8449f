"""The real values that a quantised tensor can hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from aligner.trace.tensor import Array, Quant


@dataclass(frozen=True)
class Grid:
    """real = scale * (integer - zero point), for integers of `dtype`."""

    quant: Quant
    dtype: str

    @cached_property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    @property
    def step(self) -> float:
        """The scale; the largest, if each channel has its own."""
        return max(self.quant.scale)

    @property
    def zero(self) -> int:
        return self.quant.zero_point[0]

    @property
    def real_dtype(self) -> type[np.floating[Any]]:
        """float32 where that keeps every integer apart."""
        return np.float32 if self.limits[1] < 1 << 16 else np.float64

    def scale(self, rank: int) -> Array:
        """Shaped to broadcast against a tensor of this rank."""
        return self._spread(self.quant.scale, rank)

    def zeros(self, rank: int) -> Array:
        return self._spread(self.quant.zero_point, rank)

    def real(self, integers: Array) -> Array:
        values = (integers - self.zeros(integers.ndim)) * self.scale(integers.ndim)
        return np.asarray(values, self.real_dtype)

    def steps(self, real: Array) -> Array:
        """How many steps from zero each value lies: whole numbers, as float64."""
        return np.asarray(np.rint(real / self.scale(real.ndim)))

    def integers(self, real: Array) -> Array:
        """The nearest that can be stored."""
        stored = self.steps(np.nan_to_num(real)) + self.zeros(real.ndim)
        return np.asarray(np.clip(stored, *self.limits), self.dtype)

    def of_channels(self, channels: Array) -> Grid:
        def picked(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(values[channel] for channel in channels) if len(values) > 1 else values

        return Grid(
            Quant(picked(self.quant.scale), picked(self.quant.zero_point), self.quant.axis), self.dtype
        )

    def _spread(self, values: tuple[float, ...], rank: int) -> Array:
        axis = self.quant.axis if len(values) > 1 and rank else None
        shape = [] if axis is None else [-1 if index == axis % rank else 1 for index in range(rank)]
        return np.array(values, np.float64).reshape(shape)


def power_above(values: Array) -> float:
    """The least power of two that holds these values, as a fixed-point range does; 0 if there is none."""
    largest = float(np.abs(values).max(initial=0))
    return 2.0 ** math.ceil(math.log2(largest)) if 0 < largest < math.inf else 0.0
