"""Weights that are read in the wrong order, or from the wrong place."""

import itertools
import math
import re
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from aligner.causes.attention import in_thirds
from aligner.causes.catalogue import Hypothesis, cause
from aligner.causes.site import Site
from aligner.model.folding import Linear
from aligner.model.node import LINEAR, Node, RowWise, always
from aligner.trace.tensor import Array, Shape

Order = tuple[int, ...]
_USUAL = ("OIHW", "OHWI", "HWIO", "IOHW", "HWOI", "IHWO")


def reordered(held: Order, taken: Order) -> RowWise:
    """Weights that lie in one axis order and are indexed as if in another."""

    def whole(w: Array) -> Array:
        return w.transpose(held).reshape([w.shape[axis] for axis in taken]).transpose(np.argsort(taken))

    def rows(w: Array, indices: Array) -> Array:
        grids = np.ix_(indices, *map(np.arange, w.shape[1:]))
        flat = sum(grid * step for grid, step in zip(grids, _steps(w.shape, taken), strict=True))
        return np.asarray(w.transpose(held).flat[flat])

    return RowWise(whole, rows)


def _steps(shape: Shape, order: Order) -> list[int]:
    """How far each axis steps in memory, when the axes lie in this order."""
    return [math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape))]


@cache
def _confusions(shape: Shape, letters: str) -> list[list[tuple[str, str, bool]]]:
    """The ways to mistake one order for another (held, taken, rare), grouped by what they do."""
    usual = ["".join(letter for letter in order if letter in letters) for order in _USUAL]
    every = ["".join(order) for order in itertools.permutations(letters)] if len(letters) < 5 else []
    usual = (
        usual if len(letters) < 5 else [letters, letters[0] + letters[2:] + letters[1], letters[2:] + "IO"]
    )
    pairs = [(held, letters, False) for held in usual] + [(letters, taken, False) for taken in usual[:3]]
    pairs += [("OIWH", letters, False)] * (letters == "OIHW")
    pairs += [(held, taken, True) for held in usual for taken in usual]
    pairs += [(*pair, True) for order in every for pair in ((order, letters), (letters, order))]
    probes = np.unravel_index(np.arange(1, 33) * 2654435761 % math.prod(shape), shape)
    alike: dict[bytes, dict[tuple[str, str], bool]] = {np.array(probes).tobytes(): {}}
    for held, taken, rare in pairs:
        stored, indexed = (tuple(map(letters.index, order)) for order in (held, taken))
        found = np.unravel_index(np.dot(_steps(shape, indexed), probes), [shape[axis] for axis in stored])
        source = np.array([found[stored.index(axis)] for axis in range(len(shape))])
        alike.setdefault(source.tobytes(), {}).setdefault((held, taken), rare)
    return [[(*pair, rare) for pair, rare in group.items()] for group in list(alike.values())[1:]]


@cause("weights.order", LINEAR, "Transpose the weights to the order that the kernel indexes, on export.")
def axis_order(site: Site) -> Iterator[Hypothesis]:
    """Any other axis order, a transposed dense matrix or kernel included; before or after folding."""
    layer = site.linear
    if not layer or not 2 <= layer.weights.ndim <= 5 or (site.node.op == "MatMul" and layer.weights.ndim > 2):
        return
    letters = ("OI", "IO")[layer.out_axis] + "DHW"[5 - layer.weights.ndim :]
    for group in _confusions(layer.weights.shape, letters):
        held, taken, rare = group[0]
        rewrite = reordered(tuple(map(letters.index, held)), tuple(map(letters.index, taken)))
        message = f"The weights lie in {held} order, and the port reads them as {taken}."
        port, reference = (held, taken) if taken == letters else (taken, held)
        hypothesis = partial(Hypothesis, message=message, port=port, reference=reference, rare=rare)
        # An exporter's one transposition is the same for every layer, whatever its axes are called.
        folded = [f"{[*map(letters.index, a)]} as {[*map(letters.index, b)]}" for a, b, _ in group]
        unfolded = [f"{rule}, unfolded" for rule in folded]
        if layer.norm and not held[0] == taken[0] == "O":
            yield hypothesis(layer.with_folded(rewrite), rule=folded)
            yield hypothesis(site.node.reading(1, rewrite), rule=unfolded)
        elif site.projects_all_three:
            yield hypothesis(site.node.reading(1, rewrite), rule=folded)
            for parts in ([0, 1, 2], [0], [1], [2]):
                edit = site.node.reading(1, in_thirds(rewrite, parts, layer.out_axis))
                yield hypothesis(edit, rule=unfolded if parts[1:] else None, rare=True)
        else:
            yield hypothesis(site.node.reading(1, rewrite), rule=folded + unfolded)


@cause(
    "weights.flipped",
    ("Conv", "ConvTranspose"),
    "Do not mirror the kernel: a network's Conv is a correlation.",
)
def flipped_kernel(site: Site) -> Iterator[Hypothesis]:
    axes = [axis for axis, size in enumerate(site.inputs[1].shape) if axis > 1 and size > 1]
    for flipped in dict.fromkeys([tuple(axes), *((axis,) for axis in axes)]) if axes else ():
        whole = len(flipped) == len(axes)
        how = "flipped" if whole else "flipped top to bottom" if flipped == (2,) else "flipped left to right"
        edit = site.node.reading(1, partial(np.flip, axis=flipped))
        yield Hypothesis(
            edit, f"The port's kernel is {how}.", port=how, reference="as stored", rule=how, rare=not whole
        )


@cause("weights.offset", LINEAR, "Check the sizes that are summed to find this layer in the weights file.")
def file_offset(site: Site) -> Iterator[Hypothesis]:
    """The weights start a few values early or late."""
    layer = site.linear
    if not layer:
        return
    outputs = layer.gain.size
    for offset in dict.fromkeys(n * sign for n in (1, 2, 3, 4, 8, 16, 32, outputs) for sign in (1, -1)):
        if abs(offset) >= layer.weights.size:
            continue
        side = "late" if offset > 0 else "early"
        message = f"The port starts reading this layer's weights {abs(offset)} values too {side}."
        hypothesis = partial(Hypothesis, message=message, port=offset, reference=0, rare=True, rough=True)
        following = layer.bias.reshape(-1)
        yield hypothesis(layer.with_folded(_shifted(offset, following)))
        if following.size == outputs > abs(offset):
            moved = np.concatenate(
                [layer.folded.reshape(-1)[-abs(offset) :], following, following[:outputs] * 0]
            )
            bias = moved[abs(offset) + offset :][:outputs]
            yield hypothesis(layer.with_folded(_shifted(offset, following), always(bias)))
        if site.evidence.channel_last and layer.weights[0, 0].size > 1 and layer.weights.shape[1] > 1:
            yield hypothesis(layer.with_folded(partial(_shifted_channel_last, offset, following)))
        if layer.norm:
            yield hypothesis(site.node.reading(1, _shifted(offset, following[:0])))


def _shifted(offset: int, following: Array) -> RowWise:
    """What lies before the weights is unknown, and taken as zeros."""

    def stretch(w: Array, start: int, stop: int) -> Array:
        start, stop = start + offset, stop + offset
        beyond = np.concatenate([following, np.zeros(abs(offset))])[
            max(start - w.size, 0) : max(stop - w.size, 0)
        ]
        parts = np.zeros(min(stop, 0) - min(start, 0)), w.reshape(-1)[max(start, 0) : max(stop, 0)], beyond
        return np.concatenate(parts, dtype=np.result_type(w, np.float32)).reshape(-1, *w.shape[1:])

    def rows(w: Array, indices: Array) -> Array:
        return np.concatenate([stretch(w, row * w[0].size, (row + 1) * w[0].size) for row in indices])

    return RowWise(lambda w: stretch(w, 0, w.size), rows)


def _shifted_channel_last(offset: int, following: Array, w: Array) -> Array:
    return np.moveaxis(_shifted(offset, following)(np.ascontiguousarray(np.moveaxis(w, 1, -1))), -1, 1)


@cause("weights.other_layer", LINEAR, "Point this layer at its own weights.")
def another_layers(site: Site) -> Iterator[Hypothesis]:
    layer, graph = site.linear, site.graph
    if not layer:
        return
    shape = layer.weights.shape

    def distance(node: Node) -> tuple[bool, int]:
        """Layers that are named alike but for a number come first."""
        ours, theirs = (re.sub(r"\d+", "", n.name) for n in (site.node, node))
        return ours != theirs, abs(graph.position[node.output] - graph.position[site.node.output])

    twins = [
        node
        for node in graph.nodes
        if node.op == site.node.op and node.inputs[1] != site.node.inputs[1]
        if np.shape(graph.constants.get(node.inputs[1], ())) == shape
        if node not in site.siblings or not site.feeds_attention  # else it is attention.qkv
    ]
    for node in sorted(twins, key=distance)[:12]:
        if other := Linear.at(graph, node, graph.producer):
            message = f"The port uses the weights of {node.name} here."
            hypothesis = partial(
                Hypothesis, message=message, port=node.inputs[1], reference=site.node.inputs[1]
            )
            folded = partial(_folded, other)
            yield hypothesis(layer.with_folded(folded), rare=True)
            yield hypothesis(layer.with_folded(folded, always(other.bias)), rare=True)
            own, grid = (n.quant and n.quant.inputs[1] for n in (site.node, node))
            if own and grid and own.zero != grid.zero:  # its integers, less this layer's zero point
                yield hypothesis(
                    site.node.reading(1, always(other.weights + (grid.zero - own.zero))), rare=True
                )
            if other.norm:
                yield hypothesis(site.node.reading(1, always(other.weights)), rare=True)
            for part in range(3) if site.projects_all_three else ():
                theirs = np.split(other.weights, 3, layer.out_axis)[part]
                yield hypothesis(
                    site.node.reading(1, in_thirds(always(theirs), [part], layer.out_axis)), rare=True
                )


def _folded(layer: Linear, _: Array) -> Array:
    return layer.folded


@cause("weights.sign", LINEAR, "Read the weights through a signed pointer.")
def signed_as_unsigned(site: Site) -> Iterator[Hypothesis]:
    """Weights that are shipped as bytes, with -10 read as 246."""
    layer, grid = site.linear, site.node.quant.inputs[1] if site.node.quant else None
    if not layer or (grid and grid.dtype != "int8"):
        return

    def unsigned(axes: tuple[int, ...] | None, w: Array) -> Array:
        step = 1 if site.node.quant else np.abs(w).max(axes, keepdims=True) / 127 + 1e-38
        return np.asarray(np.rint(w / step).astype(np.int8).view(np.uint8) * np.float32(step), w.dtype)

    inputs = tuple(axis for axis in range(layer.weights.ndim) if axis != layer.out_axis)
    message = "The port reads the weights' signed bytes as unsigned."
    for axes in (None,) if site.node.quant else (None, inputs):
        edits = [layer.with_folded(partial(unsigned, axes))]
        edits += [[site.node.reading(1, partial(unsigned, axes))]] if layer.norm and axes is None else []
        for index, edit in enumerate(edits):
            rule = f"{axes is None} {index}"
            yield Hypothesis(edit, message, port="uint8", reference="int8", rule=rule, rare=True, rough=True)
