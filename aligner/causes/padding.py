"""Where a window starts, what it finds outside the input, and how many windows there are."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from aligner.causes.buffers import LEFTOVERS, as_buffer, leftovers
from aligner.causes.catalogue import Fitted, Hypothesis, cause
from aligner.causes.geometry import fit_to, pads_text, with_window
from aligner.causes.site import Site
from aligner.model.node import Node, Rewrite, always
from aligner.model.window import WINDOWED, Window
from aligner.trace.tensor import Array, Shape, shape_text

_MODES = {
    "edge": "the nearest edge",
    "reflect": "a reflection",
    "symmetric": "a mirror image",
    "wrap": "the far side",
}


def _starts(window: Window) -> dict[Shape, list[str]]:
    """Other amounts of leading padding, and the rules that give each."""
    named = {
        "TensorFlow SAME": window.same_pads()[0],
        "no leading padding": (0,) * len(window.size),
        "all padding in front": tuple(b + a for b, a in zip(window.before, window.after, strict=True)),
        "symmetric padding": tuple(k // 2 for k in window.reach),
    }
    others = [tuple(k // 2 for k in window.kernel), window.after, window.before[::-1]]
    steps = [
        *itertools.product((0, -1, 1), repeat=len(window.size)),
        *((n,) * len(window.size) for n in (-2, 2, -3, 3)),
    ]
    others += [tuple(b + n for b, n in zip(window.before, step, strict=True)) for step in steps]
    starts = [
        start
        for start in dict.fromkeys([*named.values(), *others])
        if min(start) >= 0 and start != window.before
    ]
    return {start: [rule for rule in named if named[rule] == start] for start in starts}


@cause("padding.side", WINDOWED, "Use the model's pads, for each side apart.")
def other_sides(site: Site) -> Iterator[Hypothesis]:
    """The window starts at another offset, as with TensorFlow's SAME."""
    window = site.window
    if site.node.op == "Conv" and max(window.kernel) == 1 and site.residual_role() == "skip":
        return  # that is residual.shifted
    for before, rules in _starts(window).items():
        moved = replace(window, before=before)
        after = moved.pads_after(window.output)
        named = f" ({rules[0]})" if rules[:1] == ["TensorFlow SAME"] else ""
        yield Hypothesis(
            with_window(site.node, moved, window.output),
            f"The port pads {pads_text(before, after)}{named}; the model pads "
            f"{pads_text(window.before, window.after)}.",
            port=[*before, *after],
            reference=[*window.before, *window.after],
            rule=rules,
            rare=not rules,
        )


@cause("padding.side", ("ConvTranspose",), "Crop the full result by the model's pads, for each side apart.")
def other_crop(site: Site) -> Iterator[Hypothesis]:
    window, shape = site.window, site.y.shape[2:]
    for before in _starts(window):
        if "output_shape" not in site.node.attrs:
            edit = site.node.with_attrs(pads=(*before, *(0,) * len(before)), auto_pad="NOTSET")
            message = (
                f"The port crops {shape_text(before)} from the start; the model {shape_text(window.before)}."
            )
            edit = edit.writing(partial(fit_to, shape), separable=True)
            yield Hypothesis(edit, message, port=list(before), reference=list(window.before))


@cause("padding.side", ("Pad",), "Use the model's pads, for each side apart.")
def other_explicit_sides(site: Site) -> Iterator[Hypothesis]:
    if not site.node.has_input(1):
        return
    pads = site.inputs[1].reshape(2, -1)
    total = pads.sum(axis=0)
    for before in dict.fromkeys(map(tuple, (pads[1], total // 2, total - total // 2, 0 * total, total))):
        other = np.concatenate([before, total - before])
        if not np.array_equal(other, pads.reshape(-1)):
            port, reference = other.tolist(), pads.reshape(-1).tolist()
            message = f"The port pads by {port}; the model by {reference}."
            yield Hypothesis(site.node.reading(1, always(other)), message, port=port, reference=reference)


@cause("padding.value", WINDOWED, "Treat every tap outside the input as the model does.")
def other_values(site: Site) -> Iterator[Hypothesis | Fitted]:
    """Edge, reflected, stale or neighbouring values for zeros; zeros in a max pool."""
    window, op = site.window, site.node.op
    if max(*window.before, *window.trailing(window.output)) <= 0:
        return
    right = "nothing" if op == "MaxPool" else "zeros"

    def padded(pad: Any, what: str, port: object, rule: str) -> Hypothesis:
        message = f"The port pads with {what}; the model with {right}."
        rare = rule not in ("edge", "reflect", "zeros")
        return Hypothesis(site.padded_with(pad), message, port=port, reference=right, rule=rule, rare=rare)

    def constant(value: float) -> Hypothesis:
        return padded(partial(np.pad, constant_values=value), f"the value {value:g}", value, "constant")

    def unchecked(axis: int, x: Array, widths: list[tuple[int, int]]) -> Array:
        """Axes from `axis` on have no bounds check, so a tap outside lands elsewhere in the buffer."""
        index = site.evidence.from_memory(np.arange(x.size), x.shape)
        for at, (before, after) in enumerate(widths):
            if at >= axis:
                step = index.take(1, at).flat[0] - index.flat[0] if x.shape[at] > 1 else 1
                offsets = np.arange(-before, x.shape[at] + after).reshape(-1, *(1,) * (x.ndim - at - 1))
                index = index.take([0], at) + step * offsets
        values = np.where(
            (index < 0) | (index >= x.size), 0, site.evidence.to_memory(x).take(index, mode="clip")
        )
        return np.pad(values, [(0, 0) if at >= axis else width for at, width in enumerate(widths)])

    def stale(load: Callable[[], Array], x: Array, widths: list[tuple[int, int]]) -> Array:
        inside = np.pad(np.ones(x.shape, bool), widths)
        return np.where(inside, np.pad(x, widths), as_buffer(site, load, inside))

    for load in leftovers(site, 4 * site.x.size * math.prod(window.kernel)) if op == "Conv" else ():
        yield replace(padded(partial(stale, load), LEFTOVERS, "stale values", "stale"), rule=None, rough=True)
    if op == "MaxPool":
        yield padded(np.pad, "zeros", "zeros", "real zeros" if site.node.quant else "zeros")
    for mode, what in _MODES.items():
        same_as_edge = mode == "symmetric" and max(*window.before, *window.after) == 1
        if not same_as_edge and (op != "MaxPool" or mode == "wrap"):
            yield padded(partial(np.pad, mode=mode), what, mode, mode)
    for axis in dict.fromkeys((site.x.ndim - 1, 2)):
        what = "whatever lies next in the buffer, for want of a bounds check"
        yield padded(partial(unchecked, axis), what, "neighbours in memory", f"unchecked {axis}")
    if site.node.quant and (grid := site.node.quant.inputs[0]) and grid.zero:
        raw = partial(np.pad, constant_values=-grid.zero * grid.step)
        what = (
            f"the integer 0 for the zero point {grid.zero}, "
            "or skips those taps with the zero point folded into the bias"
        )
        yield padded(raw, what, "the integer 0", "zeros")
    elif op != "MaxPool":
        yield Fitted(constant, [1.0])


@cause("padding.value", ("Pad",), "Use the model's padding mode.")
def other_mode(site: Site) -> Iterator[Hypothesis]:
    right = site.node.attrs.get("mode", "constant")
    for mode in {"constant", "edge", "reflect"} - {right}:
        message = f"The port pads in {mode} mode; the model in {right} mode."
        yield Hypothesis(site.node.with_attrs(mode=mode), message, port=mode, reference=right, rule=mode)


@cause("padding.bounds", WINDOWED, "Test each tap as 0 <= row < height, and 0 <= column < width.")
def wrong_bounds_check(site: Site) -> Iterator[Hypothesis]:
    """Part of the input is taken for padding."""
    size, outside = site.window.size, -np.inf if site.node.op == "MaxPool" else 0
    if not any(site.window.before + site.window.after):
        return
    ranges = {
        "from 1": [slice(1, None)] * len(size),
        "to one less than the size": [slice(n - 1) for n in size],
        "against each other's size": [slice(n) for n in size[::-1]],
        "against the output's size": [slice(n) for n in site.window.output],
    }
    for how, parts in ranges.items():
        inside = np.zeros(size, bool)
        inside[tuple(parts)] = True
        if not inside.all():
            edit = site.node.reading(0, partial(_masked, inside, outside))
            message = f"The port checks the bounds of rows and columns {how}."
            yield Hypothesis(edit, message, port=how, reference="the whole input", rule=how, rare=True)


def _masked(inside: Array, outside: float, x: Array) -> Array:
    return np.where(inside, x, np.asarray(outside, x.dtype))


@cause("padding.count", ("AveragePool",), "Divide by the count that the model's count_include_pad gives.")
def average_counts_padding(site: Site) -> Iterator[Hypothesis]:
    counts = bool(site.node.attrs.get("count_include_pad", 0))
    message = f"The port's average {'leaves out' if counts else 'counts'} the padding; the model's does not."
    edit = site.node.with_attrs(count_include_pad=int(not counts))
    yield Hypothesis(edit, message, port=not counts, reference=counts, rule="count")


@cause("padding.trailing", WINDOWED, "Pad the end too, so that the last row and column are computed.")
def trailing_pad_dropped(site: Site) -> Iterator[Hypothesis]:
    """The windows that reach past the end are never computed, in a buffer of the right size."""
    window = site.window
    short = replace(window, after=(0,) * len(window.size), ceil=False).output
    if short == window.output or min(short) < 1:
        return

    def left_blank(y: Array) -> Array:
        return fit_to(y.shape[2:], fit_to(short, y))

    def closed_up(y: Array) -> Array:
        flat = site.evidence.to_memory(fit_to(short, y))
        return site.evidence.from_memory(np.pad(flat, (0, y.size - flat.size)), y.shape)

    message = (
        f"The port drops the trailing pad, and computes {shape_text(short)} of {shape_text(window.output)}."
    )
    rewrites: tuple[tuple[Node, Rewrite], ...] = (
        (site.end, left_blank),
        (site.node, left_blank),
        (site.end, closed_up),
    )
    for node, rewrite in dict.fromkeys(rewrites):
        yield Hypothesis(
            node.writing(rewrite), message, port=list(short), reference=list(window.output), rare=True
        )


@cause("padding.size", WINDOWED, "Compute the size as the model does: (size + pads - kernel) / stride + 1.")
def other_output_size(site: Site) -> Iterator[Hypothesis]:
    """Another padding or rounding in the size formula."""
    window, zeros = site.window, (0,) * len(site.window.size)
    rounding = "down" if window.ceil else "up"
    same, half = window.same_pads(), tuple(k // 2 for k in window.reach)
    others = {
        f"rounds the size {rounding}": replace(window, ceil=not window.ceil),
        "does not pad": replace(window, before=zeros, after=zeros),
        "drops the trailing pad": replace(window, after=zeros),
        "pads as TensorFlow's SAME": replace(window, before=same[0], after=same[1], ceil=False),
        "pads by half the kernel": replace(window, before=half, after=half),
    }
    for step in (1, -1, 2):
        before, after = (tuple(max(n + step, 0) for n in side) for side in (window.before, window.after))
        others[f"pads by {step:+d} a side"] = replace(window, before=before, after=after)
    seen = set()
    for rule, other in others.items():
        if (
            other.output != window.output
            and min(other.output) > 0
            and (other.before, other.output) not in seen
        ):
            seen.add((other.before, other.output))
            yield Hypothesis(
                with_window(site.node, other, other.output),
                f"The port {rule}, which makes {shape_text(other.output)} of {shape_text(window.size)}; "
                f"the model makes {shape_text(window.output)}.",
                port=list(other.output),
                reference=list(window.output),
                rule=rule,
                rare=not site.resized,
            )
