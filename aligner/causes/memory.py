"""Buffers that hold the wrong thing, and loops that stop early."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from aligner.causes.buffers import LEFTOVERS, as_buffer, leftovers, tenants
from aligner.causes.catalogue import Hypothesis, cause
from aligner.causes.norm import SELF_NORMS
from aligner.causes.residual import relu
from aligner.causes.site import Site
from aligner.model.node import LINEAR, Node, Rewrite, RowWise, always
from aligner.model.segment import Segment
from aligner.model.window import POOLS, WINDOWED
from aligner.trace.tensor import Array

_LAYERS = (*LINEAR, *POOLS, "GlobalAveragePool", "ReduceMean")
_WRITERS = (*_LAYERS, *SELF_NORMS, "Resize", "Concat")
_LANES = (2, 4, 8, 16, 32)
_MOST_STEPS = 256  # rows or positions that are computed one after another


@cause("memory.uncleared", _LAYERS, "Set the output to zero, or to the bias, before summing into it.")
def uncleared(site: Site) -> Iterator[Hypothesis]:
    """The sums start from whatever the buffer held."""
    add = site.next(site.biased)
    shortcut = add.inputs if add and site.residual_role() else ()  # adding that again is residual.doubled
    held = {t.label: t.load for t in tenants(site, 12) if t.name not in shortcut}
    for node in dict.fromkeys((site.end, site.biased, site.node)):
        if (previous := site.evidence.last_run(node.output)) is not None:
            held[f"{node.name}'s output from the run before"] = partial(np.asarray, previous)
    beyond = [(LEFTOVERS, load) for load in leftovers(site, site.y.size)]
    short = all(math.prod(tensor.shape) < site.y.size for tensor in tenants(site, 2)[1:])
    for label, load in [*held.items(), *beyond * short]:
        for node in dict.fromkeys((site.biased, site.node)):
            edit = node.writing(_added(site, load, site.segment.values[node.output]))
            message = f"The port sums into a buffer that still holds {label}."
            yield Hypothesis(edit, message, port=label, reference="zeros", rare=True, rough=True)


def _added(site: Site, load: Callable[[], Array], like: Array) -> RowWise:
    def some(y: Array, channels: Array) -> Array:
        if site.evidence.channel_last or len(like) > 1:
            return np.asarray(y + as_buffer(site, load, like)[:, channels])
        flat, size = load().reshape(-1), like[0, 0].size
        planes = (flat[channel * size :][:size] for channel in channels)
        return np.asarray(
            y + np.stack([np.append(p, np.zeros(size - p.size, p.dtype)) for p in planes]).reshape(y.shape)
        )

    return RowWise(lambda y: y + as_buffer(site, load, y), some)


@cause("memory.input", _LAYERS, "Check which buffer this layer reads, and who writes to it in between.")
def changed_input(site: Site) -> Iterator[Hypothesis]:
    """The input was changed between its dump and its use, or is another buffer."""
    name = site.node.inputs[0]
    if name in site.segment.producer:
        return
    for tensor in (held for tenant in tenants(site, 12) for held in site.read_as(name, tenant)):
        if tensor.name != name and tensor.shape == site.x.shape:
            edit = site.node.reading(0, partial(as_buffer, site, tensor.load))
            message = f"This layer reads {tensor.label}, not the input that was dumped."
            yield Hypothesis(edit, message, port=tensor.label, reference=name, rare=True)
    if (previous := site.evidence.last_run(name)) is not None:
        edit = site.node.reading(0, always(previous))
        yield Hypothesis(
            edit, "This layer reads its input from the run before.", port="previous", reference=name
        )
    message = "A ReLU changed this layer's input in place, after it was dumped."
    yield Hypothesis(site.node.reading(0, relu), message, port="rectified", reference=name, rare=True)


@cause("memory.aliasing", WINDOWED, "Give this layer an output buffer that does not overlap its input.")
def in_place(site: Site) -> Iterator[Hypothesis]:
    """The output goes into the input's own buffer, so later windows see earlier results."""
    window = site.window
    if site.x.shape != site.y.shape or max(window.before) < 1 or max(window.strides) > 1:
        return

    def overwriting(end: Node, axes: int, _: Array) -> Array:
        x, chain = site.x.copy(), [site.node]
        while chain[-1] is not end:
            chain += site.segment.readers(chain[-1].output)
        for at in np.ndindex(window.size[:axes]):
            part, pads = window.around([slice(n, n + 1) for n in at])
            piece = site.node.with_attrs(pads=pads, auto_pad="NOTSET", ceil_mode=None)
            feeds = {**site.segment.values, site.node.inputs[0]: x[:, :, *part]}
            y = Segment([piece, *chain[1:]], feeds, end.output).output
            x[:, :, *(slice(n, n + 1) for n in at)] = y
        return x

    for axes in dict.fromkeys((1, len(window.size))):
        unit = "position" if axes == len(window.size) else "row"
        message = f"This layer writes each {unit} of its output over its input, which later {unit}s read."
        for end in dict.fromkeys((site.end, site.biased, site.node)):
            if math.prod(window.size[:axes]) <= _MOST_STEPS:
                edit = end.writing(partial(overwriting, end, axes))
                yield Hypothesis(
                    edit, message, port=f"in place, by {unit}", reference="two buffers", rare=True
                )


def _zeroed(axis: int, start: int, x: Array) -> Array:
    x = x.copy()
    np.moveaxis(x, axis, 0)[start:] = 0
    return x


def _unwritten(site: Site, cut: Rewrite) -> Iterator[Node]:
    """The layer, with what `cut` sets to zero left as the buffer had it."""

    def leaving(held: Callable[[], Array | float], y: Array) -> Array:
        return np.where(cut(np.ones(y.shape, bool)), y, np.asarray(held(), y.dtype))

    inner = site.end.output != site.segment.target  # else a fit of the wrong places says as much
    stale = [partial(as_buffer, site, load, site.y) for load in leftovers(site, site.y.size)] if inner else []
    contents: list[Callable[[], Array | float]] = [lambda: site.blank, *stale]
    for node in dict.fromkeys((site.end, site.biased, site.node)):
        for held in contents[: None if node in (site.end, site.biased) else 1]:
            yield node.writing(partial(leaving, held))


def _remainders(size: int) -> dict[int, int]:
    """Where a loop over `size` stops, for the fewest lanes that stop there."""
    return {
        size - size % lanes: lanes
        for lanes in _LANES[::-1]
        if size % lanes and (size > lanes or (lanes == 4 and size > 1))
    }


@cause("memory.remainder", _WRITERS, "Finish the vector loop with a scalar one for what is left.")
def outputs_left_over(site: Site) -> Iterator[Hypothesis]:
    """A vector loop over the outputs has no remainder loop."""
    shape, evidence = site.y.shape, site.evidence
    views = {"channels": (shape, 1), "columns": (shape, -1)} if len(shape) > 1 else {}
    views["positions"] = ((*shape[:2], site.y[0, 0].size if len(shape) > 2 else 1), -1)

    def cut(view: tuple[int, ...], axis: int, start: int, y: Array) -> Array:
        return _zeroed(axis, start, y.reshape(view)).reshape(shape)

    def cut_flat(start: int, y: Array) -> Array:
        return evidence.from_memory(_zeroed(0, start, evidence.to_memory(y)), shape)

    cuts: list[tuple[str, int, Callable[[int, Array], Array]]] = (
        [("values", site.y.size, cut_flat)] if len(shape) > 2 else []
    )
    for what, (view, axis) in list(views.items())[: max(len(shape) - 1, 1)]:
        cuts.append((what, view[axis], partial(cut, view, axis)))
    for what, size, rewrite in cuts:
        for start, lanes in _remainders(size).items():
            message = f"The port computes {start} of {size} {what}, as a loop that steps by {lanes} would."
            for edit in _unwritten(site, partial(rewrite, start)):
                yield Hypothesis(edit, message, port=start, reference=size, rare=True, odd=not start)


@cause("memory.remainder", LINEAR, "Finish the vector loop with a scalar one for what is left.")
def inputs_left_over(site: Site) -> Iterator[Hypothesis]:
    """A vector loop over the terms of the sum has no remainder loop."""
    layer = site.linear
    if not layer or layer.weights.ndim < 2:
        return
    shape, axis = layer.weights.shape, 1 - layer.out_axis
    cuts: list[tuple[str, int, Callable[[int, Array], Array]]] = [
        ("input channels", shape[axis], partial(_zeroed, axis))
    ]
    if site.node.op == "Conv" and layer.weights[0, 0].size > 1:

        def cut_terms(start: int, w: Array) -> Array:
            rows = site.evidence.to_memory(w).reshape(len(w), -1)
            return site.evidence.from_memory(_zeroed(1, start, rows), shape)

        cuts.append(("terms", layer.weights[0].size, cut_terms))
    for what, size, rewrite in cuts:
        for start, lanes in _remainders(size).items():
            one_tap = what == "terms" and size - start == shape[1] and site.evidence.channel_last
            if what != "terms" or size - start > 1 or shape[1] > 1:  # else it is window.tap
                message = f"The port sums {start} of {size} {what}, as a loop that steps by {lanes} would."
                edit = site.node.reading(1, partial(rewrite, start))
                rules = [f"{what} by {n}" for n in _LANES if size - size % n == start]
                yield Hypothesis(
                    edit, message, port=start, reference=size, rule=rules, rare=True, odd=one_tap or not start
                )


@cause("memory.first_row", _WRITERS, "Advance the output pointer from row to row.")
def only_the_first_row(site: Site) -> Iterator[Hypothesis]:
    if site.y.ndim == 4 and site.y.shape[2] > 2:
        message = "The port writes only the first row of each channel."
        for edit in _unwritten(site, partial(_zeroed, 2, 1)):
            yield Hypothesis(edit, message, port=1, reference=site.y.shape[2], rare=True)
