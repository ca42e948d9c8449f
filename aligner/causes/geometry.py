"""Running a convolution or pool with another window."""

from functools import partial
from typing import Any

import numpy as np

from aligner.model.node import Node
from aligner.model.window import Window
from aligner.trace.tensor import Array, Shape


def with_window(node: Node, window: Window, output: Shape) -> Node:
    """The node, making `output` windows of this geometry whatever the size formula says."""
    after = window.pads_after(output)
    node = node.with_attrs(
        strides=window.strides, kernel_shape=window.kernel, auto_pad="NOTSET", ceil_mode=None
    )
    if max(window.dilations) > 1 or "dilations" in node.attrs:
        node = node.with_attrs(dilations=window.dilations)
    return node.with_attrs(pads=(*window.before, *after)).writing(partial(fit_to, output), separable=True)


def fit_to(size: Shape, x: Array) -> Array:
    """The tensor cropped, or filled with zeros, at the far end of each spatial axis."""
    x = x[tuple(map(slice, (None, None, *size)))]
    missing = [(0, wanted - held) for wanted, held in zip(size, x.shape[2:], strict=True)]
    return np.pad(x, [(0, 0), (0, 0), *missing]) if x.shape[2:] != size else x


def shifted(steps: Shape, x: Array, mode: Any = "constant") -> Array:
    """The tensor moved towards higher indices by `steps` along its last axes."""
    steps = (0,) * (x.ndim - len(steps)) + steps
    padded: Array = np.pad(x, [(max(step, 0), max(-step, 0)) for step in steps], mode)
    return padded[
        tuple(slice(max(-step, 0), max(-step, 0) + size) for step, size in zip(steps, x.shape, strict=True))
    ]


def pads_text(before: Shape, after: Shape) -> str:
    if len({*before, *after}) == 1:
        return f"{before[0]} all round"
    sides = {1: ("left", "right"), 2: ("top", "left", "bottom", "right")}.get(len(before))
    if sides is None:
        return f"{list(before)} before and {list(after)} after"
    return ", ".join(f"{side} {pad}" for side, pad in zip(sides, (*before, *after), strict=True))
