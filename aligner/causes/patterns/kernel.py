"""The error as other weights in the segment's last convolution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from aligner.causes.patterns.gains import FOLDED_ADVICE
from aligner.causes.patterns.view import Pattern, View, likely, regress, spans
from aligner.causes.site import Site
from aligner.judge.metrics import rms
from aligner.model.node import POINTWISE
from aligner.model.segment import Segment
from aligner.model.window import Window
from aligner.trace.tensor import Array

_MOST_PRODUCTS = 12_000_000
_MOST_UNKNOWNS = 1200


@dataclass(frozen=True)
class _Conv:
    site: Site
    padded: Array
    weights: Array
    window: Window
    error: Array
    """At the convolution's own output, where it is known; NaN elsewhere."""

    def patches(self, at: tuple[Array, ...], source: Array | None = None) -> Array:
        """What each of these outputs multiplies its weights with: outputs x input channels x taps."""
        window, (filters, width) = self.window, self.weights.shape[:2]
        source = self.padded if source is None else source
        steps = np.cumprod((1, *source.shape[:0:-1]))[::-1]
        first = at[1] // (filters * width // source.shape[1]) * width
        starts = at[0] * steps[0] + first * steps[1] + np.dot(steps[2:] * window.strides, at[2:])
        taps = np.dot(np.array(list(np.ndindex(window.kernel))), steps[2:] * window.dilations)
        offsets = np.arange(width)[:, None] * steps[1] + taps
        return np.asarray(source.reshape(-1)[starts[:, None, None] + offsets])

    def sample(self, unknowns: int) -> tuple[Array, ...] | None:
        """Enough known outputs to fit this many unknowns."""
        known = np.flatnonzero(~np.isnan(self.error))
        count = min(known.size, max(4 * unknowns, 2000), _MOST_PRODUCTS // self.weights[0].size)
        if count < 2 * unknowns + 8 or unknowns > _MOST_UNKNOWNS:
            return None
        return np.unravel_index(
            np.random.default_rng(0).choice(known, count, replace=False), self.error.shape
        )

    def products(self, at: tuple[Array, ...], source: Array | None = None) -> Array:
        patches = self.patches(at, source)
        return np.asarray(patches * self.weights.reshape(-1, *patches.shape[1:])[at[1]])


@lru_cache(maxsize=1)
def _last_conv(view: View) -> _Conv | None:
    """The last convolution, if only pointwise nodes lie between it and the activation."""
    evidence, segment = view.evidence, view.evidence.segment
    if not segment or not evidence.graph or not view.finite:
        return None
    graph, nodes = evidence.graph, list(segment.nodes[: -1 if view.activation else None])
    conv = max(
        (n for n in nodes if n.op.startswith("Conv")), key=lambda n: graph.depth[n.output], default=None
    )
    if conv is None or conv.writes or conv.kernel or segment.values[conv.output].shape != view.z.shape:
        return None
    site, chain = Site(conv, segment, graph, evidence), [conv]
    while chain[-1] is not nodes[-1]:
        if (after := site.next(chain[-1])) is None or after.op not in POINTWISE:
            return None
        chain.append(after)
    step = rms(site.y) or 1.0
    moved = Segment(chain[1:], {**segment.values, conv.output: site.y + step}, chain[-1].output).output
    slope = (moved - view.z) / step
    known = view.live & (np.abs(slope) > 0.05 * rms(slope))
    x, weights, window = site.x, site.inputs[1], site.window
    if conv.op == "ConvTranspose":
        if conv.attrs.get("group", 1) > 1 or any(
            pad >= n for pad, n in zip(window.before, window.reach, strict=True)
        ):
            return None
        x, weights, window = _as_a_convolution(x, weights, window)
    widths = zip(window.before, np.maximum(window.trailing(site.y.shape[2:]), 0), strict=True)
    padded = np.pad(x, [(0, 0), (0, 0), *widths])
    return _Conv(site, padded, weights, window, np.where(known, view.error / slope, np.nan))


def _as_a_convolution(x: Array, weights: Array, window: Window) -> tuple[Array, Array, Window]:
    """A transposed convolution is a plain one with the kernel flipped, over an input spread out by zeros."""
    spread = np.zeros((*x.shape[:2], *np.multiply(window.size, window.strides)), x.dtype)
    spread[:, :, *(slice(None, None, step) for step in window.strides)] = x
    before = tuple(n - 1 - pad for n, pad in zip(window.reach, window.before, strict=True))
    plain = replace(window, size=spread.shape[2:], strides=(1,) * len(before), before=before)
    return spread, np.flip(weights.swapaxes(0, 1), tuple(range(2, x.ndim))), plain


def _fit(target: Array, features: Array) -> tuple[Array, float]:
    """The coefficients, and the share of the error that they leave, allowing for their number."""
    weights = regress(target, features)
    free = 1 - features.shape[1] / features.shape[0]
    return weights, rms(target - features @ weights) / np.sqrt(free) / (rms(target) or 1)


def _enough(view: View) -> float:
    """The share of the error that a right fit may leave. Integers add a rounding at every node."""
    evidence = view.evidence
    noise = 0.8 * evidence.grid.step if evidence.grid else evidence.floor.noise
    return min(0.05 + noise / rms(evidence.error), 0.5)


def reweighted_taps(view: View) -> Pattern | None:
    """Some taps of the kernel count for more or less than one."""
    conv = _last_conv(view)
    taps = conv.weights[0, 0].size if conv else 0
    at = conv.sample(taps) if conv and taps > 1 else None
    if not conv or not at:
        return None
    change, left = _fit(conv.error[at], conv.products(at).sum(axis=1))
    if left > _enough(view) or np.ptp(change) < 0.2 * np.abs(change).max():
        return None
    changed = np.flatnonzero(np.abs(change) > 0.1 * np.abs(change).max())
    places = [list(map(int, np.unravel_index(tap, conv.weights.shape[2:]))) for tap in changed]
    counts = ", ".join(
        f"{place} x {round(1 + change[tap], 3):g}" for place, tap in zip(places[:6], changed, strict=False)
    )
    message = f"The kernel's taps count unevenly: {counts}{', ...' * (changed.size > 6)}."
    return Pattern(
        likely("window.taps", message, "Check the bounds of the kernel loops."),
        left * (left > 0.01),
        None,
        False,
    )


def mixed_taps(view: View) -> Pattern | None:
    """Each tap has the weights of other taps, in every channel alike."""
    conv = _last_conv(view)
    taps = conv.weights[0, 0].size if conv else 0
    at = conv.sample(taps**2) if conv and taps > 1 else None
    if not conv or not at:
        return None
    patches = conv.patches(at)
    features = patches.swapaxes(1, 2) @ conv.weights.reshape(-1, *patches.shape[1:])[at[1]]
    change, left = _fit(conv.error[at], features.reshape(len(patches), -1))
    sources = np.abs(change.reshape(taps, taps) + np.eye(taps)).argmax(axis=1)
    if left > 0.05 or np.array_equal(sources, np.arange(taps)):
        return None
    message = f"The kernel's taps have the weights of the taps {sources.tolist()}."
    return Pattern(
        likely("weights.values", message, "Check how the kernel is indexed."), max(left, 0.015), None, False
    )


def reweighted_inputs(view: View) -> Pattern | None:
    """Some input channels count for more or less than one; inside a segment, they may have an offset too."""
    conv = _last_conv(view)
    if not conv:
        return None
    site, width = conv.site, conv.weights.shape[1]
    inner = site.node.inputs[0] in site.segment.producer and site.graph.depth[site.node.output] > 1
    at = conv.sample(width * (1 + inner)) if width > 1 else None
    if not at:
        return None
    features = [conv.products(at).sum(axis=2)]
    if inner:
        features.append(
            conv.products(at, ((conv.padded != 0) & (conv.padded != 6)).astype(np.float32)).sum(axis=2)
        )
    change, left = _fit(conv.error[at], np.concatenate(features, axis=1))
    effect = np.abs(change) * np.concatenate([np.abs(part).mean(axis=0) for part in features])
    changed = np.flatnonzero(effect[:width] > 0.05 * effect.max())
    folded = not any(node.op == "BatchNormalization" for node in site.segment.nodes)
    if inner and left < 0.35:
        before = "In the layer before the last one, each channel"
        if effect[:width].sum() < 0.2 * effect[width:].sum():
            return Pattern(
                likely("bias.values", f"{before} is off by a constant.", "Check its bias."), left, None, False
            )
        one_sided = abs(np.dot(np.sign(change[:width]), effect[:width])) > 0.8 * effect[:width].sum()
        if folded and one_sided and effect[width:].sum() > 0.05 * effect[:width].sum():
            message = (
                f"{before} has a gain of its own, all on one side of 1: as when BatchNorm has another eps."
            )
            fix = "Take eps from the model when folding BatchNorm."
            return Pattern(likely("norm.eps", message, fix, FOLDED_ADVICE), left, None, False)
    if left > 0.05 or not changed.size:
        return None
    if np.abs(1 + change[changed]).max() < 0.02 or np.abs(1 - change[changed]).max() < 0.02:
        how = "leaves out" if change[changed[0]] < 0 else "counts twice"
        message = f"The sum {how} input channels {spans(changed)}, of {width}."
        return Pattern(
            likely("memory.remainder", message, "Check the bounds of the inner loop."), 0, None, False
        )
    low, high = 1 + change[changed].min(), 1 + change[changed].max()
    message = f"Each input channel has a gain of its own, from {low:.4g} to {high:.4g}."
    fix = "Look for a per-channel factor that is applied along the wrong axis."
    return Pattern(likely("scale.per_input", message, fix), left * (left > 0.01), None, False)


def folded_by_input(view: View) -> Pattern | None:
    """On a folded reference, folding along the wrong axis multiplies a weight by g[input] / g[output]."""
    conv = _last_conv(view)
    filters, width = conv.weights.shape[:2] if conv else (0, 1)
    at = conv.sample(width) if conv and filters == width > 3 else None
    if not conv or not at:
        return None
    terms = conv.products(at).sum(axis=2).astype(np.float64)
    terms[np.arange(len(terms)), at[1]] -= terms.sum(axis=1) + conv.error[at]
    terms /= np.linalg.norm(terms, axis=1, keepdims=True) + 1e-300
    terms = terms[:, terms.any(axis=0)]
    sizes = np.linalg.norm(terms, axis=0)
    _, (*_, second, least), (*_, gains) = np.linalg.svd(terms / sizes, full_matrices=False)
    as_it_is = np.linalg.norm(terms.sum(axis=1)) / np.linalg.norm(sizes)  # with every gain at 1
    spread = np.mean(np.abs(gains) > 0.02 * np.abs(gains).max())  # a few idle channels cancel by chance
    if least > min(0.01 * second + 3 * view.evidence.precision.unit, 0.1 * as_it_is) or spread < 0.5:
        return None
    message = "Each weight has a gain by its input channel where it should have one by its output channel."
    fix = "Multiply each output channel's weights by that channel's gain."
    return Pattern(likely("norm.fold_axis", message, fix, FOLDED_ADVICE), 0.025, None, False)


def other_weights(view: View) -> Pattern | None:
    """The port convolves the right input with the right window, and other weights."""
    conv = _last_conv(view)
    if not conv or conv.weights[0].size > _MOST_UNKNOWNS:
        return None
    unknowns = conv.weights[0].size + 1
    by_channel = np.moveaxis(conv.error, 1, 0).reshape(len(conv.weights), -1)
    counts = (~np.isnan(by_channel)).sum(axis=1)
    sizes = np.where(counts >= 1.1 * unknowns + 6, np.nansum(np.square(by_channel), axis=1), 0)
    lefts = []
    for channel in np.argsort(sizes)[-3:]:
        if sizes[channel] > 0 and np.ptp(view.port[:, channel]) > 0:
            batch, *position = np.nonzero(~np.isnan(conv.error[:, channel]))
            keep = slice(None, None, batch.size // (4 * unknowns + 500) + 1)
            at = (batch[keep], np.full_like(batch[keep], channel), *(index[keep] for index in position))
            patches = conv.patches(at).reshape(len(at[0]), -1)
            lefts.append(_fit(conv.error[at], np.column_stack([patches, np.ones(len(patches))]))[1])
    noise = view.evidence.floor.noise / rms(view.evidence.error)
    if not lefts or max(lefts) > min(max(0.002, 10 * noise), 0.2):
        return None
    wrong = np.flatnonzero(view.evidence.wrong.any(axis=(0, *range(2, view.z.ndim))))
    where = f", in output channels {spans(wrong)} only" if 0 < wrong.size < len(conv.weights) / 2 else ""
    message = f"The window and the input are right, but the weights are not the model's{where}."
    advice = "Tap the weights as the port loaded them, to see how they differ."
    return Pattern(
        likely("weights.values", message, "Check how the weights are exported and loaded.", advice),
        0.03,
        None,
        False,
    )
