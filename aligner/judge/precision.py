"""Number formats, and the evidence that a tensor went through one."""

from dataclasses import dataclass

import numpy as np

from aligner.trace.tensor import Array


@dataclass(frozen=True)
class Precision:
    name: str
    unit: float
    """The unit roundoff."""
    smallest: float
    """The absolute error of flushing a subnormal to zero, or of rounding one."""
    largest: float
    limit: float
    """How many units of error a correct layer stays under, for a sensitivity of 1."""

    def round(self, values: Array) -> Array:
        if self is FLOAT16:
            with np.errstate(over="ignore"):
                return values.astype(np.float16).astype(np.float32)
        return keep_bits(values, 7) if self is BFLOAT16 else values


FLOAT32 = Precision("float32", 2.0**-24, 2.0**-126, 3.4e38, 100)
FLOAT16 = Precision("float16", 2.0**-11, 2.0**-25, 65504, 4)
BFLOAT16 = Precision("bfloat16", 2.0**-8, 2.0**-126, 3.38e38, 4)
PRECISIONS = {precision.name: precision for precision in (FLOAT32, FLOAT16, BFLOAT16)}


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: precision.unit, default=FLOAT32)


def keep_bits(values: Array, bits: int, truncate: bool = False) -> Array:
    """float32 values with `bits` bits of mantissa left; ties go to even."""
    words = np.asarray(values, np.float32).view(np.uint32)
    dropped = np.uint32(23 - bits)
    if not truncate:
        words = words + np.uint32((1 << (22 - bits)) - 1) + ((words >> dropped) & np.uint32(1))
    return np.asarray(words >> dropped << dropped).view(np.float32)


def precision_of(values: Array, dtype: str) -> Precision:
    """The format that a tensor was stored in: its type says so, or all its values lie on that grid."""
    if dtype in ("float16", "bfloat16"):
        return PRECISIONS[dtype]
    if values.dtype.kind != "f":
        return FLOAT32
    flat = values.ravel("K")
    words = np.asarray(flat[:: flat.size // 64 + 1], np.float32).view(np.uint32)
    if (words & 0x1FFF).any():
        return FLOAT32
    telling = flat[np.isfinite(flat) & (flat != np.rint(flat))]  # whole numbers lie on every grid
    if not telling.size and np.abs(flat).max(initial=0) < 256:
        return FLOAT32
    if (
        np.unique(telling[:4096]).size >= 64
        and (words & 0xFFFF).any()
        and not (flat.astype(np.float32).view(np.uint32) & 0x2000).any()
    ):
        return FLOAT32  # shorter than float16, and longer than bfloat16: no format at all
    fits = (p for p in (BFLOAT16, FLOAT16) if np.array_equal(p.round(flat), flat, equal_nan=True))
    return next(fits, FLOAT32)
