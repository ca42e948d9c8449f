"""Slips in the tensors that layers hand on, and in how they are combined."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from aligner.causes.catalogue import Hypothesis, slip
from aligner.causes.site import Site
from aligner.causes.slips import arrays
from aligner.model.node import COPIES, INPUT, LINEAR, Node
from aligner.model.operators import standard
from aligner.model.window import POOLS
from aligner.trace.tensor import Array

_POOLS = (*POOLS, "GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
_LAYERS = (*LINEAR, *_POOLS, "Resize")
_LOOP_FIX = "Check the bounds of the loops, and that each pointer advances."
_CAUSES = {
    "order": ("layout.permuted", "Use one order where the buffer is written and where it is read."),
    "stride": ("layout.stride", "Step through the buffer by its own dimensions."),
    "displacement": ("padding.shift", "Check the leading padding, and where the first window starts."),
    "shift": ("memory.offset", "Check where the pointer starts."),
    "repeat": ("memory.repeated", _LOOP_FIX),
    "drop": ("memory.unwritten", _LOOP_FIX),
    "sum": ("memory.carried", "Clear the sum for each output."),
    "curve": ("activation.curve", "Use the model's activation, and no other."),
    "digits": ("precision.fixed_point", "Keep this tensor in float, or accept the cause."),
    "window": ("window.other", "Check the window's bounds, and how it is combined."),
}


def _nouns(site: Site, x: Array) -> list[str | None]:
    if site.graph.reads_sequences:
        return [*[None] * x.ndim, "position", "feature"][-x.ndim :]
    return [None, "channel", *[None, "row", "column"][5 - x.ndim :]][: x.ndim]


def slips_of(site: Site, x: Array, blank: float = 0) -> list[arrays.Slip]:
    if not 2 <= x.ndim <= 5 or x.dtype.kind != "f":
        return []
    nouns = _nouns(site, x)
    return [
        *arrays.of_indices(x.shape, nouns, site.sizes, blank),
        *arrays.of_orders(x.shape, nouns),
        *arrays.of_buffer(x.size, site.evidence.to_memory, site.evidence.from_memory, blank),
        *arrays.running(x.shape, nouns),
        *arrays.of_values(),
    ]


def strides_of(site: Site, x: Array, written: bool = False) -> Iterator[arrays.Slip]:
    order = (0, *range(2, x.ndim), 1) if site.evidence.channel_last else range(x.ndim)
    if 3 <= x.ndim <= 5:
        yield from arrays.of_strides(x.shape, _nouns(site, x), order, site.sizes, written)


def _placed(site: Site) -> dict[str, list[tuple[Node | None, arrays.Slip]]]:
    """By sort: each slip with the node that writes it, or with None where the layer reads it.

    A tensor inside the segment gets most slips once, as the output of the layer that makes it.
    """
    node = site.node
    placed: dict[str, list[tuple[Node | None, arrays.Slip]]] = defaultdict(list)
    fed = node.inputs[0] not in site.segment.producer or len(site.segment.readers(node.inputs[0])) > 1
    fed = fed or site.segment.producer[node.inputs[0]].op in (*COPIES, "Mul")
    reads = node.op in _LAYERS or (node.op in COPIES and site.x.ndim > site.y.ndim)
    for one in (*slips_of(site, site.x), *strides_of(site, site.x)) if reads else ():
        sort = _sort_of(site, one, read=True)
        if fed or sort in ("window", "stride"):
            placed[sort].append((None, one))
    alone = node.output == site.segment.target and not any(n.op in _LAYERS for n in site.segment.nodes)
    if node.op != INPUT and (node.op in (*_LAYERS, "Concat") or alone or site.residual):
        for one in (*slips_of(site, site.y, site.blank), *strides_of(site, site.y, written=True)):
            ends = (site.biased, site.end) if one.sort in ("sum", "curve", "digits") else (site.end,)
            placed[_sort_of(site, one, read=False)] += [(end, one) for end in dict.fromkeys(ends)]
    return placed


def _sort_of(site: Site, one: arrays.Slip, read: bool) -> str:
    spatial = (one.axis or 0) > 1 and not site.graph.reads_sequences
    if spatial and read and site.node.op in _POOLS and one.sort in ("repeat", "drop"):
        return "window"
    return "displacement" if spatial and one.sort == "shift" else one.sort


def _in_and_out(sort: str, site: Site) -> Iterator[Hypothesis]:
    for end, one in site.remembered(_placed).get(sort, ()):
        edit = end.writing(one.rewrite) if end else site.node.reading(0, one.rewrite)
        whose = "writes this layer's output" if end else "reads this layer's input"
        message = f"The port {whose} with {one.text}."
        yield Hypothesis(
            edit, message, port=one.text, reference="as computed", rare=one.rare, rough=one.rough
        )


for _sort, (_name, _fix) in _CAUSES.items():
    slip(_name, None, _fix)(partial(_in_and_out, _sort))


@slip("window.other", ("Conv",), _CAUSES["window"][1])
def part_of_the_kernel(site: Site) -> Iterator[Hypothesis]:
    shape = site.inputs[1].shape
    nouns = [None, None, *[None, "row", "column"][5 - len(shape) :]]
    middle = np.zeros(shape[2:], np.float32)
    middle[tuple(size // 2 for size in middle.shape)] = 1
    slips = [one for one in arrays.of_indices(shape, nouns) if one.sort == "drop"]
    for one in [*slips, arrays.Slip("drop", "only its middle tap", partial(np.multiply, middle))]:
        message = f"The port applies the kernel with {one.text}."
        yield Hypothesis(site.node.reading(1, one.rewrite), message, port=one.text, rule=one.text)


@slip("window.other", _POOLS, _CAUSES["window"][1])
def another_reduction(site: Site) -> Iterator[Hypothesis]:
    def through(
        there: Callable[[Array], Array], back: Callable[[Array], Array], node: Node, x: Array, *rest: Array
    ) -> Array:
        return back(standard(node, there(x), *rest))

    ways = {
        "the values negated, as for a minimum": partial(through, np.negative, np.negative),
        "their magnitudes": partial(through, np.abs, np.asarray),
        "their squares": partial(through, np.square, np.sqrt),
    }
    for what, kernel in ways.items():
        yield Hypothesis(site.node.computing(kernel), f"The port pools {what}.", port=what, rule=what)
    if site.node.op in POOLS:
        for tap, part in (taps := list(site.window.taps()))[:: max((len(taps) - 1) // 2, 1)]:
            edit = site.padded_with(partial(np.pad, mode="edge")).computing(partial(_one_tap, part))
            message = f"The port's pool takes only the tap {list(tap)}."
            yield Hypothesis(edit, message, port=list(tap), rough=True)


def _one_tap(part: tuple[slice, ...], _: Node, x: Array) -> Array:
    return x[:, :, *part]


_COMBINATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "a": lambda a, b: a + 0 * b,
    "b": lambda a, b: b + 0 * a,
    "a + b": np.add,
    "a - b": np.subtract,
    "b - a": lambda a, b: b - a,
    "a * b": np.multiply,
    "(a + b) / 2": lambda a, b: (a + b) / 2,
    "a * b * b": lambda a, b: a * b * b,
    "a * b + a": lambda a, b: a * b + a,
    "a * b + b": lambda a, b: a * b + b,
    "max(a, b)": np.maximum,
}


def _combinations(site: Site, right: str) -> Iterator[Hypothesis]:
    def kernel(formula: str, _: Node, a: Array, b: Array) -> Array:
        return _COMBINATIONS[formula](a, b)

    for formula in (formula for formula in _COMBINATIONS if formula != right):
        message = f"Where two paths meet, the port computes {formula} for {right}."
        edit = site.node.computing(partial(kernel, formula))
        yield Hypothesis(edit, message, port=formula, reference=right, rule=formula)
    for index, name in enumerate(site.node.inputs):
        own = name in site.segment.producer and len(site.segment.readers(name)) == 1  # its layer has them
        for one in () if own else slips_of(site, site.inputs[index]):
            if one.axis is not None:
                message = f"Where two paths meet, the port reads {name} with {one.text}."
                yield Hypothesis(
                    site.node.reading(index, one.rewrite),
                    message,
                    port=one.text,
                    rare=one.rare,
                    rough=one.rough,
                )


@slip("residual.combination", ("Add",), "Add the two paths, and then apply the activation.")
def another_sum(site: Site) -> Iterator[Hypothesis]:
    return _combinations(site, "a + b") if site.residual else iter(())


@slip("scale.gate", ("Mul",), "Multiply each channel by its own gate.")
def another_gating(site: Site) -> Iterator[Hypothesis]:
    return iter(()) if site.is_affine(site.node) else _combinations(site, "a * b")


@slip("layout.permuted", ("Mul", "Add", "PRelu"), _CAUSES["order"][1])
def broadcast_in_the_other_order(site: Site) -> Iterator[Hypothesis]:
    def spread(values: Array) -> Array:
        """By `i % channels` over planes, or by `i / plane` over pixels."""
        count = site.y[0, 0].size
        flat = (
            values.reshape(-1).repeat(count)
            if site.evidence.channel_last
            else np.tile(values.reshape(-1), count)
        )
        return site.evidence.from_memory(flat, site.y.shape)

    for index, values in enumerate(site.inputs):
        if site.y.ndim > 2 and 1 < np.size(values) == site.y.shape[1] < site.y.size:
            message = "The port spreads one value for each channel as if the buffer lay in the other order."
            yield Hypothesis(site.node.reading(index, spread), message, port="the other order")


@slip("layout.permuted", ("Transpose", "MergeHeads"), _CAUSES["order"][1])
def transpose_left_out(site: Site) -> Iterator[Hypothesis]:
    edit = site.node.computing(lambda _, x, *rest: x.reshape(site.y.shape))
    rule = str(site.node.attrs.get("perm"))
    yield Hypothesis(edit, "The port leaves out a transpose.", port="none", reference=rule, rule=rule)
