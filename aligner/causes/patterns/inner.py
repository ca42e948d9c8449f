"""Fits at a tensor inside the segment, seen only through the nodes after it."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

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
    """A gain and an offset for each channel of one layer."""
    usable = view.finite and not view.evidence.grid
    return _best(view, [partial(_gains, view, site) for site in layers(view)] if usable else [])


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
    segment, evidence = view.evidence.segment, view.evidence
    first = next((node for node in segment.nodes if node.op not in COPIES), None) if segment else None
    if not segment or not first or first.op not in LINEAR or not view.finite or evidence.grid:
        return None
    reader = segment.nodes[0]
    x = segment.values[reader.inputs[0]]

    def run(places: slice, params: Array) -> Array:
        flat = evidence.to_memory(x).copy()
        flat[places] += rms(x) * params.astype(x.dtype)
        changed = always(evidence.from_memory(flat, x.shape))
        return segment.run([replace(reader, reads=((0, changed), *reader.reads))])

    for count, end in itertools.product((4, 16, 64), ("first", "last")):
        places = slice(count) if end == "first" else slice(-count, None)
        if 2 * count > x.size or np.count_nonzero(evidence.wrong) < count + 4:
            continue
        reached = run(places, 3 * signs(0)[:count]) != view.expected
        reached = reached.any(axis=1, keepdims=True) if reached.ndim > 1 else reached
        if (evidence.wrong & ~reached).any():
            continue
        found = _descend(view, partial(run, places), np.eye(count), apart=False)
        message = f"This layer saw other values within the {end} {count} places of its input."
        mistake = likely("memory.overrun", message, "Check the sizes of the buffers beside its input.")
        if found and (pattern := view.matched(mistake, found[1], 0.02)):
            return pattern
    return None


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


def _gains(view: View, site: Site) -> Pattern | None:
    source = site.biased.output
    values = site.segment.values[source]
    tail = site.segment.after(source)
    channels, mean = values.shape[1], values.mean((0, *range(2, values.ndim)))
    apart = all(map(_keeps_channels, tail)) and view.port.shape[1] == channels and view.port.ndim > 2
    if not tail or view.port.size < 6 * channels:
        return None
    centred, size = values - per_channel(mean, values), rms(values) or 1.0

    def run(params: Array) -> Array:
        """`params` holds each channel's change of gain about its mean, and of mean."""
        moved = values + per_channel(params[0], values) * centred + per_channel(size * params[1], values)
        return Segment(
            tail, {**site.segment.values, source: moved.astype(values.dtype)}, site.segment.target
        ).output

    # Where no later node mixes the channels, one run probes them all.
    probes = (
        np.eye(2)[:, :, None] * np.ones(channels) if apart else np.eye(2 * channels).reshape(-1, 2, channels)
    )
    found = _descend(view, run, probes, apart)
    if not found:
        return None
    params, output, doubt = found
    noise = max(rms(difference(view.port, output)), view.evidence.floor.noise)
    offset = size * params[1] - params[0] * mean
    effects = np.abs(params[0]) / doubt[0], np.abs(params[1]) / doubt[1], np.abs(offset) / size / doubt[1]
    fit = Fit.of(params[0], offset, effects, noise, np.ones(channels, bool))
    mistake = named(view, site, fit)
    loose = (
        mistake and mistake.cause == "norm.eps" and fit.gain.size >= 6
    )  # it may be in the other layers too
    return view.matched(mistake, output, 0.6 if loose else 0.15) if mistake else None


def _descend(
    view: View, run: Callable[[Array], Array], probes: Array, apart: bool
) -> tuple[Array, Array, Array] | None:
    """Gauss-Newton from zero: the parameters, the output, and each parameter's doubt for a unit of noise."""
    port, shape = view.port, probes.shape[1:]
    if len(probes) * port.size > _MOST_ENTRIES:
        return None

    def rows(output: Array) -> Array:
        return np.moveaxis(output, 1, 0).reshape(port.shape[1], -1) if apart else output.reshape(1, -1)

    def shaped(solution: Array) -> Array:
        return solution.T if apart else solution.reshape(shape)

    params, start = np.zeros(shape), time.thread_time()
    output, inverse = run(params), None
    cost = (time.thread_time() - start) * len(probes)
    for round_ in range(12):
        left = rms(difference(port, output))
        if (inverse is None or left > 0.02 * rms(port)) and view.can_afford(cost):
            slopes = np.stack([rows(run(params + 0.01 * probe) - output) * 100 for probe in probes], axis=1)
            gram = (slopes @ slopes.swapaxes(1, 2)).astype(np.float64)
            damping = 1e-6 * np.einsum("bii->bi", gram) + 1e-9 * gram.max() + 1e-300
            inverse = np.linalg.inv(gram + damping[:, :, None] * np.eye(len(probes)))
        if inverse is None or not np.isfinite(inverse).all():
            return None
        step = shaped((inverse @ (slopes @ rows(difference(port, output))[:, :, None]))[:, :, 0])
        tries = ((params + share * step, run(params + share * step)) for share in (1, 0.4, 0.1))
        params, output = next((t for t in tries if rms(difference(port, t[1])) < left), (params, output))
        if rms(difference(port, output)) > (0.9 if round_ else 0.8) * left:
            break
    assert inverse is not None
    return params, output, shaped(np.sqrt(np.abs(np.einsum("bii->bi", inverse))))


def _keeps_channels(node: Node) -> bool:
    depthwise = node.op == "Conv" and node.attrs.get("group", 1) > 1
    return depthwise or node.op in (*POINTWISE, *POOLS, "Resize")
