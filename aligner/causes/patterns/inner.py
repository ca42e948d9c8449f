"""Fits at a tensor inside the segment, seen only through the nodes after it."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from aligner.causes.geometry import shifted
from aligner.causes.inputs import NORMALISED
from aligner.causes.patterns.gains import Fit, layers, named
from aligner.causes.patterns.view import Pattern, View, likely
from aligner.causes.site import Site
from aligner.judge.floor import signs
from aligner.judge.metrics import difference, rms
from aligner.model.node import ACTIVATIONS, COPIES, INPUT, LINEAR, POINTWISE, Node, always
from aligner.model.operators import ReplayError, per_channel, standard
from aligner.model.segment import Segment
from aligner.model.window import POOLS
from aligner.trace.tensor import Array

_MOST_ENTRIES = 30_000_000  # of a Jacobian
_KNOTS = 17
_MOST_LAYERS = 6  # in a short segment


def activation(view: View) -> Pattern | None:
    """Any smooth curve in place of an activation, at one of them or at all of a kind."""
    segment = view.evidence.segment
    if not segment or not view.finite or view.evidence.grid or view.port.size < 3 * _KNOTS:
        return None
    nodes = [node for node in reversed(segment.nodes) if node.op in ACTIVATIONS]
    kinds = [tuple(other for other in nodes if other.op == node.op) for node in nodes]
    groups = dict.fromkeys(
        [*((node,) for node in nodes if node is not view.activation), *(k for k in kinds if len(k) > 1)]
    )
    return _best(view, [partial(_curve, view, segment, group) for group in groups])


def gains(view: View) -> Pattern | None:
    """A gain and an offset for each channel of one layer, or of all the layers of a short segment."""
    sites = list(layers(view)) if view.finite and not view.evidence.grid else []
    groups = [*([site] for site in sites), *[sites] * (1 < len(sites) <= _MOST_LAYERS)]
    return _best(view, [partial(_gains, view, group) for group in groups])


def picture(view: View) -> Pattern | None:
    """The input with its colours mixed, its levels bent, or its neighbouring pixels blended."""
    segment = view.evidence.segment
    first = segment.nodes[0] if segment else None
    if not segment or not first or first.op != INPUT or not view.finite:
        return None
    x = segment.values[first.output]
    if x.ndim not in (3, 4) or x.shape[1] > 4 or x.dtype.kind != "f" or view.port.size < 400:
        return None
    size, planes = rms(x), [per_channel(row, x) for row in np.eye(x.shape[1], dtype=x.dtype)]
    bends = [np.maximum(x - knot, 0) for knot in np.quantile(x, [0.15, 0.38, 0.62, 0.85])]
    steps = list(itertools.product((0, 1, -1), repeat=x.ndim - 2))[1:]
    sorts = {
        "colours mixed, scaled or offset": [
            p * s for p in planes for s in (*np.split(x, len(planes), 1), size + 0 * x)
        ],
        "levels bent by a curve": [plane * bend for plane in planes for bend in bends],
        "neighbouring pixels blended": [shifted(step, x, "edge") - x for step in steps],
        "another scale or origin": [
            (shifted(step, x, "edge") - x)
            * np.linspace(-1, 1, x.shape[axis]).reshape(-1, *(1,) * (x.ndim - axis - 1))
            for step in steps
            for axis in 2 + np.flatnonzero(step)
            if np.count_nonzero(step) == 1
        ],
    }
    changes = np.array([change for sort in sorts.values() for change in sort], x.dtype)

    def run(params: Array) -> Array:
        return segment.run([first.writing(always(x + np.tensordot(params.astype(x.dtype), changes, 1)))])

    found = _descend(view, run, np.eye(len(changes)), apart=False)
    if not found:
        return None
    parts = np.split(found[0], np.cumsum([len(sort) for sort in sorts.values()]))
    effects = [rms(np.tensordot(part, sort, 1)) for part, sort in zip(parts, sorts.values(), strict=False)]
    shown = [what for what, effect in zip(sorts, effects, strict=True) if effect > 0.2 * max(effects)]
    message = f"The port acts as if its input had {', and '.join(shown)}."
    mistake = likely("input.other", message, NORMALISED, "Tap the input, to see how it differs.")
    pattern = view.matched(mistake, found[1], 0.6 if view.port.size > 40 * len(changes) else 0.25)
    return pattern and pattern._replace(left=max(pattern.left, 0.01))


def overwritten_input(view: View) -> Pattern | None:
    """The first or the last few values of the input were others by the time that the layer read them."""
    nodes = view.evidence.segment.nodes if view.evidence.segment else ()
    weighted = next((node.op in LINEAR for node in nodes if node.op not in COPIES), False)
    weighted = weighted and sum(node.op in LINEAR for node in nodes) <= _MOST_LAYERS
    fits = itertools.product((4, 16, 64) if weighted else (), ("first", "last"))
    return _best(view, [partial(_overwritten, view, None, *fit) for fit in fits])


def overwritten_inside(view: View) -> Pattern | None:
    """The same for the start of a buffer between two layers of a short segment."""
    sites = list(layers(view))
    fits = itertools.product((16, 64), sites[1:] if len(sites) <= _MOST_LAYERS else ())
    return _best(view, [partial(_overwritten, view, site.end, count, "first") for count, site in fits])


def _overwritten(view: View, writer: Node | None, count: int, end: str) -> Pattern | None:
    """With no `writer`, it is the segment's input."""
    evidence, segment = view.evidence, view.evidence.segment
    if not segment or not view.finite or evidence.grid:
        return None
    reader = segment.nodes[0]
    x = segment.values[writer.output if writer else reader.inputs[0]]
    places = slice(count) if end == "first" else slice(-count, None)

    def run(params: Array) -> Array:
        flat = evidence.to_memory(x).copy()
        flat[places] += rms(x) * params.astype(x.dtype)
        changed = always(evidence.from_memory(flat, x.shape))
        return segment.run(
            [writer.writing(changed) if writer else replace(reader, reads=((0, changed), *reader.reads))]
        )

    if 2 * count > x.size or np.count_nonzero(np.abs(evidence.error) > 3 * evidence.floor.rms) < count + 2:
        return None
    reached = (run(3 * signs(0)[:count]) != view.expected) | (run(-3 * signs(0)[:count]) != view.expected)
    beyond = np.where(reached.any(axis=1, keepdims=True) if reached.ndim > 1 else reached, 0, evidence.error)
    if (evidence.wrong & (beyond != 0)).any():
        return None
    found = _descend(view, run, np.eye(count), apart=False)
    buffer = f"the output of {writer.name}" if writer else "this layer's input"
    message = f"Other values lay within the {end} {count} places of {buffer} when it was read."
    mistake = likely("memory.overrun", message, "Check the sizes of the buffers beside it.")
    at_most = min(0.02 + 1.1 * rms(beyond) / rms(evidence.error), 0.8)  # rounding, where it cannot reach
    return view.matched(mistake, found[1], at_most) if found else None


def _best(view: View, fits: list[Callable[[], Pattern | None]]) -> Pattern | None:
    patterns: list[Pattern] = []
    for fit in fits:
        if not view.can_afford(0.05) or any(pattern.left < 0.01 for pattern in patterns):
            break
        with contextlib.suppress(ReplayError):
            patterns += filter(None, [fit()])
    return min(patterns, key=lambda pattern: pattern.left, default=None)


def _curve(view: View, segment: Segment, nodes: tuple[Node, ...]) -> Pattern | None:
    x = np.concatenate([segment.values[node.inputs[0]].reshape(-1)[:20_000] for node in nodes])
    even = np.linspace(x.min(), x.max(), _KNOTS // 2)
    knots = np.unique([0, -1e-6 * np.ptp(x), *even, *np.quantile(x, np.linspace(0.03, 0.97, _KNOTS // 2))])
    size = rms(segment.values[nodes[0].output]) or 1.0

    def run(params: Array) -> Array:
        def bent(node: Node, x: Array, *rest: Array) -> Array:
            return np.asarray(standard(node, x, *rest) + size * np.interp(x, knots, params), x.dtype)

        return segment.run(node.computing(bent) for node in nodes)

    found = _descend(view, run, np.eye(knots.size), apart=False)
    if not found:
        return None
    at = int(np.abs(found[0] / found[2]).argmax())
    message = (
        f"The port's {nodes[0].op} is another curve: "
        f"at {knots[at]:.3g} it is off by {size * found[0][at]:+.3g}."
    )
    fix = "Use the model's activation, or accept the cause if this is a choice."
    return view.matched(
        likely("activation.curve", message, fix, nodes=tuple(n.name for n in nodes)), found[1], 0.2
    )


def _gains(view: View, sites: Sequence[Site]) -> Pattern | None:
    segment = sites[0].segment
    outputs = [segment.values[site.biased.output] for site in sites]
    means = [values.mean((0, *range(2, values.ndim))) for values in outputs]
    sizes = [rms(values) or 1.0 for values in outputs]
    *cuts, channels = itertools.accumulate(mean.size for mean in means)
    tail = segment.after(sites[-1].biased.output)
    apart = not cuts and all(map(_keeps_channels, tail)) and view.port.ndim > 2
    apart = apart and view.port.shape[1] == channels
    if not tail or view.port.size < (3 if cuts else 6) * channels:
        return None

    def moved(params: Array, mean: Array, size: float, y: Array) -> Array:
        """`params` holds each channel's change of gain about its mean, and of mean."""
        gain, offset = 1 + params[0], size * params[1] - params[0] * mean
        return np.asarray(y * per_channel(gain, y) + per_channel(offset, y), y.dtype)

    def run(params: Array) -> Array:
        parts = zip(sites, np.split(params, cuts, 1), means, sizes, strict=True)
        return segment.run(
            site.biased.writing(partial(moved, part, mean, size))
            for site, part, mean, size in parts
            if part.any()
        )

    # Where no later node mixes the channels, one run probes them all.
    probes = (
        np.eye(2)[:, :, None] * np.ones(channels) if apart else np.eye(2 * channels).reshape(-1, 2, channels)
    )
    found = _descend(view, run, probes, apart)
    if not found:
        return None
    noise = max(rms(difference(view.port, found[1])), view.evidence.floor.noise)
    fits = zip(sites, np.split(found[0], cuts, 1), np.split(found[2], cuts, 1), means, sizes, strict=True)
    site, params, doubt, mean, size = max(fits, key=lambda fit: rms(fit[1] / fit[2]))
    offset = size * params[1] - params[0] * mean
    effects = np.abs(params[0]) / doubt[0], np.abs(params[1]) / doubt[1], np.abs(offset) / size / doubt[1]
    fit = Fit.of(params[0], offset, effects, noise, np.ones(mean.size, bool))
    if not (mistake := named(view, site, fit)):
        return None
    if cuts:
        message = f"{mistake.message} The layers beside it are off in the same way."
        return view.matched(structs.replace(mistake, message=message), found[1], 0.03)
    loose = mistake.cause == "norm.eps" and fit.gain.size >= 6  # it may be in the other layers too
    return view.matched(mistake, found[1], 0.6 if loose else 0.15)


def _descend(
    view: View, run: Callable[[Array], Array], probes: Array, apart: bool
) -> tuple[Array, Array, Array] | None:
    """Levenberg-Marquardt from zero: the parameters, the output, and their doubts for a unit of noise."""
    port, shape = view.port, probes.shape[1:]
    if len(probes) * port.size > _MOST_ENTRIES:
        return None

    def rows(output: Array) -> Array:
        return np.moveaxis(output, 1, 0).reshape(port.shape[1], -1) if apart else output.reshape(1, -1)

    def shaped(solution: Array) -> Array:
        return solution.T if apart else solution.reshape(shape)

    def damped(damping: float) -> Array:
        diagonal = damping * np.einsum("bii->bi", gram) + 1e-9 * gram.max() + 1e-300
        return np.asarray(gram + diagonal[:, :, None] * np.eye(len(probes)))

    params, start = np.zeros(shape), time.thread_time()
    output = run(params)
    cost = (time.thread_time() - start) * len(probes)
    if not view.can_afford(cost):
        return None
    for round_ in range(12):
        residual = rows(difference(port, output))[:, :, None]
        left = rms(residual)
        if not round_ or (left > 0.02 * rms(port) and view.can_afford(cost)):
            slopes = np.stack([rows(run(params + 0.01 * probe) - output) * 100 for probe in probes], axis=1)
            gram = (slopes @ slopes.swapaxes(1, 2)).astype(np.float64)
        if not np.isfinite(gram).all():
            return None
        steps = (np.linalg.solve(damped(damping), slopes @ residual) for damping in (1e-6, 1e-2, 1, 10))
        tries = ((ahead := params + shaped(step[:, :, 0]), run(ahead)) for step in steps)
        best = min(tries, key=lambda tried: rms(difference(port, tried[1])))
        params, output = best if rms(difference(port, best[1])) < left else (params, output)
        if rms(difference(port, output)) > (0.9 if round_ else 0.8) * left:
            break
    return params, output, shaped(np.sqrt(np.abs(np.einsum("bii->bi", np.linalg.inv(damped(1e-6))))))


def _keeps_channels(node: Node) -> bool:
    depthwise = node.op == "Conv" and node.attrs.get("group", 1) > 1
    return depthwise or node.op in (*POINTWISE, *POOLS, "Resize")
