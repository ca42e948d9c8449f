"""The geometry of a convolution or a pool."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aligner.model.node import Node
from aligner.trace.tensor import Shape

POOLS = ("MaxPool", "AveragePool")
WINDOWED = ("Conv", *POOLS)


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis in each field, with ONNX's defaults and `auto_pad` spelt out."""

    size: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    ceil: bool = False

    @classmethod
    def of(cls, node: Node, size: Shape, kernel: Shape) -> Window:
        rank = len(size)
        strides, dilations = (node.attrs.get(key) or (1,) * rank for key in ("strides", "dilations"))
        pads = node.attrs.get("pads") or (0,) * (2 * rank)
        window = cls(
            size, kernel, strides, dilations, pads[:rank], pads[rank:], bool(node.attrs.get("ceil_mode"))
        )
        rule = node.attrs.get("auto_pad", "NOTSET")
        if rule.startswith("SAME"):
            before, after = window.same_pads()[:: 1 if rule == "SAME_UPPER" else -1]
            return cls(size, kernel, strides, dilations, before, after)
        return window

    @property
    def reach(self) -> Shape:
        """The kernel's extent once it is dilated."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def output(self) -> Shape:
        sizes = []
        for n, k, s, b, a in zip(self.size, self.reach, self.strides, self.before, self.after, strict=True):
            steps = (n + b + a - k + (s - 1) * self.ceil) // s
            sizes.append(steps + (not self.ceil or steps * s < n + b))  # a window never starts in the padding
        return tuple(sizes)

    def same_pads(self) -> tuple[Shape, Shape]:
        """TensorFlow's SAME: the least padding that gives size / stride outputs, any odd one at the end."""
        axes = zip(self.size, self.reach, self.strides, strict=True)
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in axes]
        return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)

    def trailing(self, output: Shape) -> Shape:
        """How far the last of `output` windows reaches past the input; negative if it stops short."""
        axes = zip(output, self.size, self.reach, self.strides, self.before, strict=True)
        return tuple((o - 1) * s + k - n - b for o, n, k, s, b in axes)

    def pads_after(self, output: Shape) -> Shape:
        """The padding behind the input that `output` windows need."""
        return tuple(max(pad, 0) for pad in self.trailing(output))

    def widths(self, output: Shape) -> list[tuple[int, int]]:
        """All the padding that they need, as `np.pad` takes it."""
        return [(0, 0), (0, 0), *zip(self.before, self.pads_after(output), strict=True)]

    def around(self, outputs: Sequence[slice]) -> tuple[list[slice], Shape]:
        """The part of the input, and the pads, that make just these outputs along the first axes."""
        part, before, after = [], list(self.before), list(self.after)
        for axis, wanted in enumerate(outputs):
            start = wanted.start * self.strides[axis] - self.before[axis]
            stop = (wanted.stop - 1) * self.strides[axis] - self.before[axis] + self.reach[axis]
            part.append(slice(max(start, 0), stop))
            before[axis], after[axis] = max(-start, 0), max(stop - self.size[axis], 0)
        return part, (*before, *after)

    def taps(self) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each kernel position, and the part of the padded input that it reads."""
        for tap in itertools.product(*map(range, self.kernel)):
            axes = zip(tap, self.dilations, self.strides, self.output, strict=True)
            yield tap, tuple(slice(t * d, t * d + (o - 1) * s + 1, s) for t, d, s, o in axes)
