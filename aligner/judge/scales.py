"""The scale of integers that nobody declares: the one that fits, and those that a porter would choose."""

import math

import numpy as np

from aligner.judge.metrics import rms
from aligner.model.grid import Grid, power_above
from aligner.trace.tensor import Array, Quant


def fitted_scale(integers: Array, expected: Array) -> Quant:
    """From the values that do not saturate. After a gross fault only the sizes are left to go by."""
    inside = (integers > integers.min()) & (integers < integers.max()) & np.isfinite(expected)
    q, real = (side[inside if inside.sum() >= 8 else ...].astype(np.float64) for side in (integers, expected))
    dq, dreal = q - q.mean(), real - real.mean()
    if dq @ dreal > 0.9 * math.sqrt((dq @ dq) * (dreal @ dreal)):
        step = float((dreal @ dreal) / (dq @ dreal))
        return _snapped(step, round(q.mean() - real.mean() / step), float(q.std()), trusted=True)
    zero = int(integers.min()) if expected.min() >= 0 and integers.min() < -64 else 0
    return _snapped((rms(expected) or 1.0) / (rms(integers - zero) or 1.0), zero, 0.0, trusted=bool(zero))


def _snapped(step: float, zero: int, spread: float, trusted: bool) -> Quant:
    """A step near a power of two is that power, and so is any that cannot be `trusted`.

    `spread` is the integers' standard deviation, beside which a small zero point is none.
    """
    power = 2.0 ** round(math.log2(step))
    affine = abs(zero) > 0.2 * spread + 1 or abs(step / power - 1) > 0.12
    return Quant((step,), (zero,)) if trusted and affine else Quant((power,), (0,))


def usual_step(values: Array | None, dtype: str) -> float:
    """The finest power of two at which the reference's tensor fits, which is how a porter chooses."""
    return 0.0 if values is None else power_above(values) / (np.iinfo(dtype).max + 1)


def oddness(grid: Grid, usual: float) -> float:
    """From 0 to 0.7. A porter has seen more inputs than this one, so twice the usual step is no surprise."""
    return 0.7 if grid.zero else {1: 0.0, 2: 0.05, 4: 0.35}.get(grid.step / usual, 0.7)
