"""Slips in weights, biases and the other constants."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from aligner.causes.attention import borrowing
from aligner.causes.catalogue import Fitted, Hypothesis, slip
from aligner.causes.norm import NORMS
from aligner.causes.site import Site
from aligner.causes.slips import arrays
from aligner.model.node import ACTIVATIONS, LINEAR, RECURRENT, Node, always
from aligner.model.operators import epsilon, per_channel, standard
from aligner.trace.tensor import Array, Shape

_LOADER_FIX = "Check how this layer's constants are exported, and how they are indexed."


def _reading(node: Node, index: int, what: str, slips: Iterable[arrays.Slip]) -> Iterator[Hypothesis]:
    for one in slips:
        yield _using(node.reading(index, one.rewrite), what, one)


def _using(edit: Node | list[Node], what: str, one: arrays.Slip) -> Hypothesis:
    message = f"The port uses {what} with {one.text}."
    return Hypothesis(
        edit, message, port=one.text, reference="as stored", rule=one.text, rare=one.rare, rough=one.rough
    )


def _of_a_row(values: Array, noun: str) -> list[arrays.Slip]:
    nouns = [
        noun if size == values.size else "row" if axis < values.ndim - 1 else "column"
        for axis, size in enumerate(values.shape)
    ]
    return [*arrays.of_indices(values.shape, nouns), *arrays.of_values()]


@slip("weights.values", LINEAR, _LOADER_FIX)
def weights(site: Site) -> Iterator[Hypothesis]:
    layer = site.linear
    if not layer or not 2 <= layer.weights.ndim <= 4:
        return
    shape = layer.weights.shape
    nouns = [*("output channel", "input channel")[:: -1 if layer.out_axis else 1]]
    nouns += ["kernel row", "kernel column"][4 - len(shape) :]
    slips = [*arrays.of_values(), *arrays.of_indices(shape, nouns), *_interleavings(shape, layer.out_axis)]
    slips += [*arrays.of_buffer(layer.weights.size, np.ravel, np.reshape)]
    for written in (False, True):
        slips += arrays.of_strides(shape, nouns, range(len(shape)), tuple({*shape} - {1}), written)
    for one in sorted(slips, key=lambda one: one.rare):
        if one.sort == "drop" and one.axis != layer.out_axis:
            continue  # a loop that stops early is a slip of the input or the window
        yield _using(layer.with_folded(one.rewrite), "this layer's weights", one)
        if layer.norm and one.axis in (None, layer.out_axis):
            yield _using(site.node.reading(1, one.rewrite), "the weights, before it folds them,", one)


def _interleavings(shape: Shape, out_axis: int) -> Iterator[arrays.Slip]:
    """SIMD kernels take a few filters together, value by value."""

    def mixed(count: int, packed: bool, weights: Array) -> Array:
        whole, size = len(weights) // count * count, weights[0].size
        blocks = weights[:whole].reshape((-1, count, size) if packed else (-1, size, count)).swapaxes(1, 2)
        return np.concatenate([blocks.reshape(whole, *shape[1:]), weights[whole:]])

    for count, packed in itertools.product((4, 8, 2), (False, True)) if not out_axis else ():
        text = f"its filters {'interleaved' if packed else 'taken as interleaved'} {count} at a time"
        yield arrays.Slip("order", text, partial(mixed, count, packed), rare=True)


@slip("precision.quantised_weights", LINEAR, "Keep this layer's weights in float, or accept the cause.")
def quantised_weights(site: Site) -> Iterator[Hypothesis]:
    layer = site.linear
    if not layer or not site.evidence.slight or site.evidence.grid:
        return

    def rounded(bits: int, axes: Shape | None, weights: Array) -> Array:
        step = np.abs(weights).max(axes, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
        return np.asarray(np.rint(weights / step) * step, weights.dtype)

    others = tuple(axis for axis in range(layer.weights.ndim) if axis != layer.out_axis)
    for bits, (scope, axes) in itertools.product((8, 4), {"tensor": None, "channel": others}.items()):
        what = f"{bits} bits, with one scale for each {scope}"
        rewrite = partial(rounded, bits, axes)
        for edit in (layer.with_folded(rewrite), site.node.reading(1, rewrite))[: 1 + bool(layer.norm)]:
            yield Hypothesis(
                edit, f"The port's weights have {what}.", port=what, reference="float", rule=what
            )


@slip("bias.late", LINEAR, "Add the bias, and then apply the activation.")
def bias_after_the_activation(site: Site) -> Iterator[Hypothesis]:
    if (layer := site.linear) and layer.bias.size > 1 and site.end is not site.biased:
        bias = layer.bias if site.node.op == "MatMul" else per_channel(layer.bias, site.y)
        edits = [*layer.with_folded(bias=np.zeros_like), site.end.writing(partial(np.add, bias))]
        yield Hypothesis(edits, "The port adds the bias after the activation.", port="after", rule="after")


@slip("activation.early", ("BatchNormalization",), "Apply the norm, and then the activation.")
def norm_after_the_activation(site: Site) -> Iterator[Hypothesis]:
    if (after := site.next(site.node)) and after.op in ACTIVATIONS:
        rest = [site.segment.values.get(name) for name in after.inputs[1:]]
        edits = [site.node.reading(0, lambda x: standard(after, x, *rest)), after.becoming("Identity")]
        yield Hypothesis(
            edits, "The port applies the activation before the norm.", port="before", rule="early"
        )


@slip("weights.other_layer", LINEAR, "Point each layer at its own weights.")
def siblings_swapped(site: Site) -> Iterator[Hypothesis]:
    twins = [site.segment.producer.get(node.output) for node in site.siblings]
    if len(twins) == 2 and twins[0] is site.node and (other := twins[1]):
        edits = [*borrowing(site, site.node, other), *borrowing(site, other, site.node)]
        message = f"The port has the weights of {site.node.name} and {other.name} swapped."
        yield Hypothesis(edits, message, port="swapped", reference="as stored", rule="swapped")


@slip("bias.values", (*LINEAR, "Add"), _LOADER_FIX)
def bias(site: Site) -> Iterator[Hypothesis | Fitted]:
    node, layer = site.node, site.linear
    if node.op == "Add" and site.is_affine(node):
        index = int(not site.is_constant(node.inputs[0]))
        if max(np.shape(site.inputs[index]), default=1) == site.inputs[index].size:
            yield from _reading(node, index, "the bias", _of_a_row(site.inputs[index], "value"))
    if not layer or layer.bias.size < 2:
        return

    def times(gain: float) -> Hypothesis:
        edit = layer.with_folded(bias=lambda values: gain * values)
        return Hypothesis(edit, f"The port's bias is {gain:g} x the model's.", port=gain, reference=1)

    def from_the_weights(part: slice, held: Array) -> Array:
        return layer.folded.reshape(-1)[part].reshape(held.shape)

    for one in _of_a_row(layer.bias, "value"):
        yield _using(layer.with_folded(bias=one.rewrite), "the bias", one)
    for where, part in (("first", slice(layer.bias.size)), ("last", slice(-layer.bias.size, None))):
        edit = layer.with_folded(bias=partial(from_the_weights, part))
        yield Hypothesis(
            edit, f"The port takes the {where} of the weights for the bias.", port=where, rare=True
        )
    yield Fitted(times, [4.0, 0.25, float(layer.weights.shape[1 - layer.out_axis])])


@slip("norm.parameters", NORMS, "Compute (x - mean) / sqrt(variance + eps) * gamma + beta.")
def norm_constants(site: Site) -> Iterator[Hypothesis]:
    node, values = site.node, site.inputs
    names = dict(zip(range(1, len(node.inputs)), ("gamma", "beta", "mean", "variance"), strict=False))
    hypothesis = partial(Hypothesis, reference="as stored")
    for (a, first), (b, second) in itertools.combinations(names.items(), 2):
        edit = node.reading(a, always(values[b])).reading(b, always(values[a]))
        yield hypothesis(edit, f"The port has {first} and {second} swapped.", port=[second, first])
    for index, name in names.items():
        edit = node.reading(index, np.ones_like if name in ("gamma", "variance") else np.zeros_like)
        yield hypothesis(edit, f"The port leaves out the norm's {name}.", port=f"no {name}", rule=name)
        plain = (one for one in _of_a_row(values[index], "value") if one.sort not in ("drop", "digits"))
        yield from _reading(node, index, f"the norm's {name}", plain)
    for power, how in ((2, "divides by the variance itself"), (-1, "multiplies by the root")) * (4 in names):
        edit = node.with_attrs(epsilon=0.0).reading(4, always((values[4] + epsilon(node)) ** power))
        yield hypothesis(edit, f"The port's norm {how}.", port=how, rule=how)


@slip("activation.curve", ("PRelu",), "Index the slope by the channel.")
def slopes(site: Site) -> Iterator[Hypothesis]:
    return _reading(site.node, 1, "the slopes", _of_a_row(site.inputs[1], "value"))


@slip("weights.values", ("Gather",), "Check which row of the table is looked up.")
def looked_up_rows(site: Site) -> Iterator[Hypothesis]:
    if site.graph.is_parameter(site.node.inputs[0]):
        for step in (1, -1, 2):
            edit = site.node.reading(1, partial(np.add, step))
            yield Hypothesis(
                edit, f"The port's row of the table is off by {step:+d}.", port=step, reference=0
            )


@slip("weights.values", ("Add",), "Check which row of the table is looked up.")
def rows_looked_up_once(site: Site) -> Iterator[Hypothesis]:
    """Position embeddings follow from the input's shape alone, so their lookup is in no segment."""
    for index, name in enumerate(site.node.inputs):
        if site.graph.is_parameter(name) and site.inputs[index].squeeze().ndim == 2:  # an exporter cut it out
            yield from _reading(site.node, index, "the table", _of_a_row(site.inputs[index], "value"))
        elif site.graph.is_looked_up(name):
            table, rows = site.graph.constants[site.graph.producer[name].inputs[0]], site.inputs[index]
            for step in (1, 2):
                later = np.roll(table, -step, 0)[: rows.shape[-2]].reshape(rows.shape)
                message = f"The port counts positions from {step}."
                yield Hypothesis(site.node.reading(index, always(later)), message, port=step, reference=0)


@slip("recurrent.other", RECURRENT, "Check the cell's equations.")
def gates(site: Site) -> Iterator[Hypothesis | Fitted]:
    node, names = site.node, "iofc" if site.node.op == "LSTM" else "zrh"

    def changed(gate: int, parts: int, gain: float, offset: float, values: Array) -> Array:
        stacked = values.reshape(len(values), parts, len(names), -1).copy()
        stacked[:, :, gate] = gain * stacked[:, :, gate] + offset / parts
        return stacked.reshape(values.shape)

    def raised(gate: int, offset: float) -> Hypothesis:
        edit = node.reading(3, partial(changed, gate, 2, 1, offset))
        return Hypothesis(
            edit, f"The port adds {offset:g} to the gate {names[gate]}.", port=offset, reference=0
        )

    for gate, name in enumerate(names):
        edit = node
        for index in filter(node.has_input, (1, 2, 3)):
            edit = edit.reading(index, partial(changed, gate, 1 + (index == 3), -1, 0))
        yield Hypothesis(edit, f"The port's gate {name} works the other way round.", port=name, rule=name)
        if node.has_input(3):
            yield Fitted(partial(raised, gate), [1.0])
    usual = ("Sigmoid", "Tanh", "Tanh")[: len(names) - 1]
    for place, other in itertools.product(range(len(usual)), ("HardSigmoid", "Sigmoid", "Tanh", "Relu")):
        if other != usual[place] and "activations" not in node.attrs:
            functions = (*usual[:place], other, *usual[place + 1 :]) * len(site.inputs[1])
            message = f"The port's cell has {other} for {usual[place]}."
            edit = node.with_attrs(activations=functions)
            yield Hypothesis(edit, message, port=other, reference=usual[place], rule=f"{other} {place}")
