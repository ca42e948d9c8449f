"""What a window covers, and how its taps are combined."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from aligner.causes.buffers import as_buffer
from aligner.causes.catalogue import Fitted, Hypothesis, cause
from aligner.causes.geometry import fit_to, with_window
from aligner.causes.site import Site
from aligner.model.node import Node, RowWise
from aligner.model.operators import standard
from aligner.model.window import POOLS, WINDOWED, Window
from aligner.trace.tensor import Array, Shape, shape_text

_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_OPPOSITES = {"MaxPool": "AveragePool", "GlobalMaxPool": "GlobalAveragePool", "ReduceMax": "ReduceMean"}
_OPPOSITES |= {average: maximum for maximum, average in _OPPOSITES.items()}


def _others(right: Shape, choices: tuple[int, ...]) -> list[Shape]:
    """The same other value on every axis, on one axis alone, or the axes swapped."""
    rank = len(right)
    single = [(*right[:axis], n, *right[axis + 1 :]) for n in choices[:2] for axis in range(rank)]
    return [
        other
        for other in dict.fromkeys([*((n,) * rank for n in choices), right[::-1], *single])
        if other != right
    ]


def _as_laid_out(site: Site, y: Array) -> Array:
    return as_buffer(site, lambda: y, site.y)


def _changed(site: Site, other: Window, what: str, port: Shape, right: Shape) -> Iterator[Hypothesis]:
    """In a buffer of the right size, and in one of the size that follows."""
    message = f"The port uses a {what} of {shape_text(port)}; the model has {shape_text(right)}."
    for output in dict.fromkeys((site.window.output, other.output)):
        resized = output != site.window.output
        if min(output) > 0:
            edit = with_window(site.node, other, output)
            yield Hypothesis(
                edit, message, port=list(port), reference=list(right), rare=resized != site.resized
            )
            if resized and not site.resized and site.end.output != site.segment.target:
                edit = edit.writing(partial(_as_laid_out, site))  # the next layer reads on regardless
                yield Hypothesis(edit, message, port=list(port), reference=list(right), rare=True)


@cause("window.stride", WINDOWED, "Take the stride from the model, for each axis.")
def other_stride(site: Site) -> Iterator[Hypothesis]:
    window = site.window
    for strides in _others(window.strides, (1, 2, 3, max(window.kernel))):
        yield from _changed(site, replace(window, strides=strides), "stride", strides, window.strides)


@cause("window.dilation", WINDOWED, "Step the taps by the model's dilation.")
def other_dilation(site: Site) -> Iterator[Hypothesis]:
    window = site.window
    for dilations in _others(window.dilations, (1, 2, 3, 4)):
        other = replace(window, dilations=dilations)
        if other.reach != window.reach and (site.node.op == "Conv" or max(window.dilations) > 1):
            half = tuple(k // 2 for k in other.reach)
            wider = tuple(pad * d for pad, d in zip(window.before, dilations, strict=True))
            for padded in dict.fromkeys(
                replace(other, before=p, after=p) if p else other for p in ((), half, wider)
            ):
                yield from _changed(site, padded, "dilation", dilations, window.dilations)


@cause("window.dilation", WINDOWED, "Step the outputs by the stride, and the taps by the dilation.")
def stride_and_dilation_swapped(site: Site) -> Iterator[Hypothesis]:
    window = site.window
    other = replace(window, strides=window.dilations, dilations=window.strides)
    if other.reach != window.reach and site.node.op == "Conv":
        message = "The port steps its taps by the stride, and its outputs by the dilation."
        edit = with_window(site.node, other, window.output)
        yield Hypothesis(
            edit, message, port=list(other.dilations), reference=list(window.dilations), rare=True
        )


@cause("window.kernel", POOLS, "Take the window's size from the model.")
def other_pool_size(site: Site) -> Iterator[Hypothesis]:
    window = site.window
    for kernel in _others(window.kernel, (2, 3, 1, max(window.kernel) + 1, max(window.kernel) + 2)):
        other, half = replace(window, kernel=kernel), tuple((k - 1) // 2 for k in kernel)
        for padded in dict.fromkeys((other, replace(other, before=half, after=half))):
            yield from _changed(site, padded, "window", kernel, window.kernel)


def _weighted(node: Node, gains: Array) -> Node:
    """The convolution with each tap counted `gains` times."""
    return node.reading(1, RowWise(lambda w: w * gains, lambda w, rows: w[rows] * gains))


@cause("window.kernel", ("Conv",), "Loop over the whole kernel.")
def smaller_kernel(site: Site) -> Iterator[Hypothesis]:
    """The loops stop one short, or cover only the middle."""
    kernel = site.window.kernel
    every = range(len(kernel))
    parts = [
        [slice(-1 if axis in axes else None) for axis in every] for axes in (every, *([a] for a in every))
    ]
    parts += [[slice(1, -1) if k > 2 else slice(None) for k in kernel]]
    parts += [[slice(size)] * len(kernel) for size in range(1, max(kernel) - 1)]
    seen: set[bytes] = set()
    for part in parts:
        gains = np.zeros(kernel, np.float32)
        gains[tuple(part)] = 1
        used = gains[tuple(part)].shape
        if min(used) and gains.tobytes() not in seen and gains.sum() < gains.size - 1:
            seen.add(gains.tobytes())
            message = f"The port uses only {shape_text(used)} of the {shape_text(kernel)} kernel."
            yield Hypothesis(
                _weighted(site.node, gains), message, port=list(used), reference=list(kernel), rare=True
            )


@cause("window.tap", ("Conv",), "Check the bounds of the kernel loops, and any tap that is peeled off them.")
def tap_dropped_or_doubled(site: Site) -> Iterator[Hypothesis]:
    kernel = site.window.kernel
    taps = list(np.ndindex(kernel))
    for tap in () if len(taps) == 1 else taps if len(taps) <= 49 else (taps[0], taps[-1]):
        for count, how in ((0, "leaves out"), (2, "counts twice")):
            gains = np.ones(kernel, np.float32)
            gains[tap] = count
            message = f"The port {how} the kernel's tap {list(tap)}."
            port = {"tap": list(tap), "count": count}
            edit = _weighted(site.node, gains)
            rule = {taps[0]: f"{how} the first", taps[-1]: f"{how} the last"}.get(tap)
            yield Hypothesis(edit, message, port=port, reference=port | {"count": 1}, rule=rule, rare=True)


@cause("window.tap", POOLS, "Check the bounds of the window's loops.")
def pool_tap_dropped(site: Site) -> Iterator[Hypothesis]:
    window, maximum = site.window, site.node.op == "MaxPool"
    parts = dict(window.taps())
    widths = window.widths(window.output)

    def without(dropped: Shape, node: Node, x: Array) -> Array:
        def taps(values: Array) -> Array:
            padded = np.pad(values, widths, constant_values=-np.inf if maximum else 0)
            return np.stack([padded[:, :, *part] for tap, part in parts.items() if tap != dropped])

        if maximum:
            return np.asarray(taps(x).max(axis=0))
        share = standard(node, np.ones_like(x)) / np.stack(
            [np.pad(np.ones_like(x), widths)[:, :, *p] for p in parts.values()]
        ).sum(axis=0)
        return np.asarray(taps(x).sum(axis=0) * share)

    taps = list(parts)
    for tap in () if len(taps) == 1 else taps if len(taps) <= 9 else (taps[0], taps[-1]):
        port = {"tap": list(tap), "count": 0}
        edit = site.node.computing(partial(without, tap))
        yield Hypothesis(
            edit,
            f"The port leaves out the window's tap {list(tap)}.",
            port=port,
            reference=port | {"count": 1},
            rule={taps[0]: "leaves out the first", taps[-1]: "leaves out the last"}.get(tap),
            rare=True,
        )


@cause("window.groups", ("Conv",), "Give output group g the input channels from g * (channels / groups) on.")
def other_grouping(site: Site) -> Iterator[Hypothesis]:
    groups, channels = site.node.attrs.get("group", 1), np.arange(site.x.shape[1])
    if groups == 1:
        return
    size, outputs = channels.size // groups, site.y.shape[1]
    sources = {"the first group's inputs": channels % size}
    if size > 1:
        sources["interleaved inputs"] = channels.reshape(size, groups).T.reshape(-1)
    for what, source in sources.items():
        edit = site.node.reading(0, partial(np.take, indices=source, axis=1))
        yield Hypothesis(edit, f"The port gives each group {what}.", port=what, reference=f"{groups} groups")
    if outputs > groups:
        source = (np.arange(outputs)[:, None] % groups * size + np.arange(size)).reshape(-1)
        edit = site.node.with_attrs(group=outputs).reading(0, partial(np.take, indices=source, axis=1))
        message = "The port puts output channel c in group c % groups."
        yield Hypothesis(edit, message, port="c % groups", reference="c / (channels / groups)")


@cause("window.pool", tuple(_OPPOSITES), "Use the model's kind of pool.")
def max_for_average(site: Site) -> Iterator[Hypothesis]:
    node, other = site.node, _OPPOSITES[site.node.op]
    kept = {
        key: value for key, value in node.attrs.items() if key not in ("count_include_pad", "storage_order")
    }
    edit = replace(node, op=other, attrs=kept, opset=max(node.opset, 19) if node.op in POOLS else node.opset)
    port, reference = ("maximum", "average") if node.op in _AVERAGES else ("average", "maximum")
    hypothesis = partial(Hypothesis, message=f"The port takes the {port}; the model the {reference}.")
    yield hypothesis(edit, port=port, reference=reference)
    if other == "AveragePool":
        yield hypothesis(edit.with_attrs(count_include_pad=1), port=port, reference=reference)


@cause("window.divisor", _AVERAGES, "Divide by the number of values in the window.")
def other_divisor(site: Site) -> Iterator[Fitted]:
    count = _count(site)
    node = site.node.with_attrs(count_include_pad=1) if site.node.op == "AveragePool" else site.node

    inner = site.end.output not in site.graph.originals(
        site.segment.target
    )  # the next layer may have the gain
    usual = {count - 1, *site.x.shape[2:], *site.node.attrs.get("kernel_shape", ())}
    usual |= {n**2 for n in (*range(1, 17), *site.x.shape[2:])} | {2**n for n in range(12)}

    def dividing(divisor: float) -> Hypothesis:
        edit = node.writing(lambda y: y * (count / divisor), separable=True)
        message = f"The port divides the sum by {divisor:g}; the window holds {count} values."
        return Hypothesis(edit, message, port=divisor, reference=count, odd=inner and divisor not in usual)

    yield Fitted(dividing, [count + 1.0, 1.0, count**0.5, 2.0 * count], lowest=1e-6)


@cause(
    "window.divisor",
    _AVERAGES,
    "Divide by the number of values in the window; a shift serves only for a power of two.",
)
def shift_for_a_division(site: Site) -> Iterator[Hypothesis]:
    node, count = site.node, _count(site)
    grid = node.quant.inputs[0] if node.quant else None

    def shifting(bits: int, zero: int, node: Node, x: Array, *rest: Array) -> Array:
        assert grid
        sums = np.rint(count * standard(node, (grid.steps(x) + zero).astype(np.float32), *rest))
        return np.asarray((np.floor(sums / 2**bits) - zero) * grid.step)

    for bits in dict.fromkeys((2, count.bit_length() - 1, count.bit_length())) if grid else ():
        for zero in dict.fromkeys((grid.zero, 0)) if grid and 2**bits != count else ():
            message = f"The port averages by sum >> {bits}; the window holds {count} values."
            yield Hypothesis(
                node.computing(partial(shifting, bits, zero)), message, port=2**bits, reference=count
            )


def _count(site: Site) -> int:
    return int(math.prod(site.node.attrs.get("kernel_shape", [site.x.size // max(site.y.size, 1)])))


@cause("window.resize", ("Resize",), "Map output to input coordinates by the model's rule.")
def other_resize_rule(site: Site) -> Iterator[Hypothesis]:
    keys = ("mode", "coordinate_transformation_mode", "nearest_mode")
    mode, coordinates, rounding = map(
        site.node.attrs.get, keys, ("nearest", "half_pixel", "round_prefer_floor")
    )
    right = f"{mode}, {coordinates}" + (f", {rounding}" if mode == "nearest" else "")
    ramp = np.arange(site.x[0, 0].size, dtype=site.x.dtype).reshape(1, 1, *site.x.shape[2:]) ** 2
    sizes = np.array((1, 1, *site.y.shape[2:]))
    seen: set[bytes] = set()
    for other in dict.fromkeys((mode, "nearest", "linear", *["cubic"] * (site.x.ndim == 4))):
        for rule in dict.fromkeys((coordinates, "half_pixel", "asymmetric", "align_corners")):
            for tie in dict.fromkeys((rounding, "floor", "round_prefer_ceil", "round_prefer_floor", "ceil")):
                attrs = dict(zip(keys, (other, rule, tie if other == "nearest" else "floor"), strict=True))
                probe = Node("", "Resize", ("x", "", "", "sizes"), ("y",), attrs)
                if (picture := standard(probe, ramp, None, None, sizes).tobytes()) in seen:
                    continue
                if seen:
                    port = f"{other}, {rule}" + (f", {tie}" if other == "nearest" else "")
                    message = f"The port resizes by the rule ({port}); the model by ({right})."
                    yield Hypothesis(
                        site.node.with_attrs(**attrs), message, port=port, reference=right, rule=port
                    )
                seen.add(picture)


@cause("window.stride", ("ConvTranspose",), "Take the stride and the dilation from the model.")
def other_transposed_stride(site: Site) -> Iterator[Hypothesis]:
    right = site.window.strides
    for strides in _others(right, (1, 2, 3)):
        edit = site.node.with_attrs(strides=strides, output_padding=None)
        message = f"The port uses a stride of {shape_text(strides)}; the model has {shape_text(right)}."
        edit = edit if site.resized else edit.writing(partial(fit_to, site.y.shape[2:]))
        yield Hypothesis(edit, message, port=list(strides), reference=list(right), rare=True)
