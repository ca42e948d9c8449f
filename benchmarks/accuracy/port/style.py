"""The harmless choices in which correct ports differ."""

from dataclasses import dataclass, fields

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def rounded(x, dtype):
    """The values after a trip through a buffer of that type."""
    return x if dtype == "float32" else x.astype(DTYPES[dtype]).astype(x.dtype)


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


@dataclass(frozen=True)
class FloatStyle:
    """How any float port stores and dumps its tensors."""

    storage: str = "float32"
    weights: str = "float32"
    wide_ends: bool = False
    """The input and the logits stay float32 when the other tensors do not."""
    exact: bool = False
    """Work in float64: the yardstick for a port's own rounding."""

    density: str = "layers"
    """layers, blocks or logits."""
    dump_input: bool = False
    container: str = "dict"
    """dict, npy or bin."""
    index: bool = False
    batch_axis: bool = True
    widen: bool = False
    """16-bit tensors are dumped as float32."""
    samples: int = 1

    @property
    def precision(self):
        if self.storage != "float32" and self.wide_ends and self.density == "logits":
            return "16 bits that no dump shows"
        return self.storage if self.storage != "float32" or self.weights == "float32" else "16-bit weights"

    def __str__(self):
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return " ".join(
            name if value is True else f"{name}={value}" for name, value in values.items() if value
        )


@dataclass(frozen=True)
class Style(FloatStyle):
    conv: str = "gemm"
    """gemm, taps, sequential, winograd2 or winograd4."""
    fold: bool = True
    fuse_activation: bool = True
    fuse_add: bool = False
    sequential_sums: bool = False
    fast_exp: bool = False
    channel_last: bool = False
    wide_bias: bool = True
    """Biases stay float32 when the weights do not."""
    repeat: bool = False
    """Every sample is the same picture."""

    @classmethod
    def random(cls, rng, narrow, **fixed):
        """`narrow` is the chance that 16-bit numbers are used at all."""

        def chance(p):
            return bool(rng.random() < p)

        half = pick(rng, ["float16", "bfloat16"])
        precisions = [(half, half), (half, half), (half, "float32"), ("float32", half)]
        storage, weights = pick(rng, precisions) if chance(narrow) else ("float32", "float32")
        drawn = {
            "conv": pick(rng, ["gemm", "gemm", "taps", "sequential", "winograd2", "winograd4"]),
            "fold": chance(0.7),
            "fuse_activation": chance(0.6),
            "fuse_add": chance(0.25),
            "sequential_sums": chance(0.5),
            "fast_exp": chance(0.3),
            "channel_last": chance(0.35),
            "storage": storage,
            "weights": weights,
            "wide_bias": chance(0.5),
            "wide_ends": chance(0.4),
            "dump_input": chance(0.5),
            "container": pick(rng, ["dict", "npy", "bin", "bin"]),
            "index": chance(0.5),
            "batch_axis": chance(0.6),
            "widen": chance(0.3),
            "samples": 3 if chance(0.12) else 1,
        } | fixed
        return cls(**drawn | ({"container": "dict"} if drawn["samples"] > 1 else {}))
