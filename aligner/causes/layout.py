"""Activations that one layer writes in one order and the next reads in another."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from aligner.causes.catalogue import Hypothesis, cause
from aligner.causes.site import Site
from aligner.model.node import INPUT, LINEAR, Rewrite
from aligner.model.window import POOLS
from aligner.trace.tensor import Array, Shape

_READERS = (*LINEAR, *POOLS, "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize", "DepthToSpace")


def last_as_first(x: Array) -> Array:
    """Channel-last bytes, taken for channel-first."""
    return np.moveaxis(x, 1, -1).reshape(x.shape)


def first_as_last(x: Array) -> Array:
    return np.moveaxis(x.reshape(x.shape[0], *x.shape[2:], x.shape[1]), -1, 1)


def _is_map(x: Array) -> bool:
    return x.ndim > 2 and x.shape[1] > 1 and x[0, 0].size > 1


def _is_oblong_map(x: Array) -> bool:
    """With as many channels as positions, the two orders are each other's transpose: one mistake, not two."""
    return _is_map(x) and x.shape[1] != x[0, 0].size


def _misplaced(
    site: Site, rewrite: Rewrite, applies: Callable[[Array], bool], what: str, port: str, reference: str
) -> Iterator[Hypothesis]:
    """The node reads a tensor that is rearranged, or its layer writes one."""
    node, hypothesis = site.node, partial(Hypothesis, port=port, reference=reference)
    if node.op in _READERS and applies(site.x):
        yield hypothesis(node.reading(0, rewrite), f"This layer's input is mixed up: {what}.")
    ends = [site.end] if node.op in _READERS else [node] if node.output == site.segment.target else []
    for end in ends if applies(site.y) else ():
        whose = "The port's input" if node.op == INPUT else "This layer's output"
        yield hypothesis(end.writing(rewrite), f"{whose} is mixed up: {what}.")
    if ends and site.linear and site.linear.norm and applies(site.y):
        yield hypothesis(node.writing(rewrite), f"The norm's input is mixed up: {what}.", rare=True)


@cause(
    "layout.channels", None, "Use one order in the layer that writes the buffer and in the one that reads it."
)
def channel_order(site: Site) -> Iterator[Hypothesis]:
    """Channel-last for channel-first, or the reverse."""
    for rewrite, inverse, held, taken in (
        (last_as_first, first_as_last, "channel-last (HWC)", "channel-first (CHW)"),
        (first_as_last, last_as_first, "channel-first (CHW)", "channel-last (HWC)"),
    ):
        applies = _is_map if rewrite is last_as_first else _is_oblong_map
        yield from _misplaced(site, rewrite, applies, f"it lies {held}, but is used as {taken}", held, taken)
        if (
            site.node.op in _READERS
            and _is_map(site.x)
            and _is_map(site.y)
            and (applies(site.x) or applies(site.y))
        ):
            reader = site.node.reading(0, inverse)
            edit = [reader.writing(rewrite)] if site.end is site.node else [reader, site.end.writing(rewrite)]
            message = f"This layer reads and writes {held}; the buffers around it are {taken}."
            yield Hypothesis(edit, message, port=held, reference=taken)


@cause("layout.transposed", None, "Index the buffer as row * width + column.")
def height_and_width(site: Site) -> Iterator[Hypothesis]:
    """H and W swapped."""

    def is_image(x: Array) -> bool:
        return x.ndim == 4 and min(x.shape[2:]) > 1 and not site.graph.softmax_after(site.node.output)

    def oblong(x: Array) -> bool:
        return is_image(x) and x.shape[2] != x.shape[3]

    def turned(x: Array) -> Array:
        return x.reshape(*x.shape[:2], x.shape[3], x.shape[2])

    what = "height and width are swapped"
    yield from _misplaced(site, lambda x: x.swapaxes(2, 3).reshape(x.shape), is_image, what, "WH", "HW")
    if site.y.ndim == 4 or np.ndim(site.x) == 4:
        yield from _misplaced(site, lambda x: turned(x).swapaxes(2, 3), oblong, what, "WH", "HW")
        if site.node.op in ("Conv", *POOLS) and oblong(site.x):
            shape = site.y.shape
            edit = site.node.reading(0, turned).writing(lambda y: y.reshape(shape))
            yield Hypothesis(edit, "This layer is given its width for its height.", port="WH", reference="HW")


@cause(
    "layout.flatten", ("Gemm", "MatMul"), "Permute the dense layer's columns to the port's order, on export."
)
def flatten_order(site: Site) -> Iterator[Hypothesis]:
    """A feature map flattened in the other order before a dense layer."""
    *_, source = site.graph.originals(site.node.inputs[0])
    if (turn := site.graph.producer.get(source)) and turn.op == "Transpose":  # a channel-last model's own
        source = turn.inputs[0]
    shape = next((tensor.shape for tensor in site.earlier if tensor.name == source), ())
    if len(shape) > 2 and shape != site.x.shape and shape[1] > 1 and np.prod(shape[2:]) > 1:
        for rewrite, port, reference in ((last_as_first, "HWC", "CHW"), (first_as_last, "CHW", "HWC")):
            edit = site.node.reading(0, partial(_through, shape, rewrite))
            message = f"The port flattens in {port} order; the dense layer's weights expect {reference}."
            yield Hypothesis(edit, message, port=port, reference=reference)


def _through(shape: Shape, rewrite: Rewrite, x: Array) -> Array:
    return rewrite(x.reshape(shape)).reshape(x.shape)


@cause("layout.packed", None, "Pack and unpack channels on both sides of this buffer, or on neither.")
def channel_packs(site: Site) -> Iterator[Hypothesis]:
    """Channels interleaved in fours or eights, as for SIMD."""

    def packed(n: int, x: Array) -> Array:
        return x.reshape(x.shape[0], -1, n, x[0, 0].size).swapaxes(2, 3).reshape(x.shape)

    def unpacked(n: int, x: Array) -> Array:
        return x.reshape(x.shape[0], -1, x[0, 0].size, n).swapaxes(2, 3).reshape(x.shape)

    def divides(n: int, x: Array) -> bool:
        return _is_map(x) and x.shape[1] % n == 0 and x.shape[1] > n

    for n in (4, 8):
        pack, applies = f"packs of {n}", partial(divides, n)
        for rewrite, held, taken in ((packed, pack, "planes"), (unpacked, "planes", pack)):
            what = f"its channels lie in {held}, but are used as {taken}"
            for hypothesis in _misplaced(site, partial(rewrite, n), applies, what, held, taken):
                yield replace(hypothesis, rare=True)


@cause("layout.gaps", None, "Step through the buffer by its aligned stride on both sides.")
def alignment_gaps(site: Site) -> Iterator[Hypothesis]:
    """Each channel or row starts on an aligned address for one side, and not for the other."""

    def run(axes: int, x: Array) -> int:
        return int(np.prod(x.shape[axes:]))

    def spaced(axes: int, n: int, x: Array) -> Array:
        rows = np.pad(x.reshape(-1, run(axes, x)), ((0, 0), (0, -run(axes, x) % n)))
        return rows.reshape(-1)[: x.size].reshape(x.shape)

    def skipping(axes: int, n: int, x: Array) -> Array:
        size = run(axes, x)
        stride = size + -size % n
        flat = np.pad(x.reshape(-1), (0, x.size // size * stride - x.size))
        return flat.reshape(-1, stride)[:, :size].reshape(x.shape)

    def needs_gap(axes: int, n: int, x: Array) -> bool:
        gap = -run(axes, x) % n if x.ndim > axes else 0
        return gap > 0 and (n == 4 or gap != -run(axes, x) % (n // 2))

    for axes, part in ((2, "channel"), (3, "row")):
        for n in (4, 8, 16):
            aligned, applies = f"each {part} aligned to {n} values", partial(needs_gap, axes, n)
            for rewrite, held, taken in ((spaced, aligned, "no gaps"), (skipping, "no gaps", aligned)):
                what = f"it is written with {held}, and read with {taken}"
                for hypothesis in _misplaced(site, partial(rewrite, axes, n), applies, what, held, taken):
                    yield replace(hypothesis, rare=True)


@cause("layout.depth_to_space", ("DepthToSpace",), "Split the channel index in the model's order.")
def depth_to_space_order(site: Site) -> Iterator[Hypothesis]:
    mode = site.node.attrs.get("mode", "DCR")
    other = "CRD" if mode == "DCR" else "DCR"
    message = f"The port unpacks depth in {other} order; the model has {mode}."
    yield Hypothesis(site.node.with_attrs(mode=other), message, port=other, reference=mode)


@cause("layout.concat", ("Concat",), "Join the tensors in the model's order, along its axis.")
def concat_order(site: Site) -> Iterator[Hypothesis]:
    """The parts in reverse, or channel-last buffers joined end to end."""
    node = site.node
    edit = replace(node, inputs=node.inputs[::-1])
    yield Hypothesis(
        edit, "The port joins the tensors in reverse order.", port="reversed", reference="in order"
    )

    def end_to_end(_: object, *parts: Array) -> Array:
        return site.evidence.from_memory(np.concatenate([*map(site.evidence.to_memory, parts)]), site.y.shape)

    message = "The port copies the buffers end to end, which is not the model's axis."
    yield Hypothesis(node.computing(end_to_end), message, port="end to end", reference=node.attrs["axis"])
