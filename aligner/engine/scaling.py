"""Settling the scales of a fixed-point port, layer by layer, also where a fault keeps one from fitting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from aligner.engine.replay import Replay
from aligner.engine.scales import misfit, scaled
from aligner.engine.scene import Scene
from aligner.engine.survey import survey
from aligner.judge.metrics import measure
from aligner.model.grid import power_above
from aligner.model.node import LINEAR
from aligner.model.operators import ReplayError
from aligner.pairing.pair import Pair, Slot
from aligner.trace.tensor import Array, Quant


def with_scales(scene: Scene, pairs: Sequence[Pair]) -> list[Pair]:
    """In order, since each fit needs the layers before it. The replay then saturates where the port must."""
    settled = []
    for old in pairs:
        pair = old
        if old.fixed_point and (slot := _quantised_twin(scene.replay, old.name)):
            whole = old.tensor.nbytes == math.prod(old.shape)
            pair = replace(old, slot=slot, dtype=old.tensor.dtype or (whole and slot.dtype) or old.dtype)
        elif old.fixed_point and old.fits:
            pair = _with_scale(scene, old)
        scene.replay = scene.replay if pair is old else scene.replay.moved(old, pair)
        if pair.fixed_point and pair.fits and pair.grid:
            low, high = pair.grid.real(np.array(pair.grid.limits)).tolist()
            node = scene.replay.graph.between(scene.replay.placed, pair.name)[-1]
            scene.replay = scene.replay.edited([replace(node, limits=(low, high))])
        settled.append(pair)
    return settled


def _with_scale(scene: Scene, bare: Pair) -> Pair:
    fit = partial(scaled, expected=partial(_expected, scene.replay, bare.name), options=scene.options)
    pair = fit(bare)
    if pair.scaling == "guessed":
        # Whether another order is a fault is for the next layer to say, unless a map was flattened into it.
        others = (fit(replace(bare, axes=axes)) for axes in bare.orders() if axes != bare.axes)
        pair = next((other for other in others if other.scaling == "fitted"), pair)
        pair = pair if bare.slot.unflattened and not pair.axes else replace(pair, axes=bare.axes)
    if not pair.scaling or pair.axes != bare.axes:
        return pair
    pair, pinned = _as_its_consumers_took_it(scene, bare, pair)
    return pair if pinned else _under_a_mistake(scene, bare, pair)


def _as_its_consumers_took_it(scene: Scene, bare: Pair, pair: Pair) -> tuple[Pair, bool]:
    """The scale that leaves the fewest faults, and whether it stands out. A consumer's bias pins it."""
    replay, fitted = scene.replay, pair.scaling == "fitted"
    consumers = [replay.placed[name] for name in replay.graph.next_known(replay.placed, bare.name)]
    consumers = [
        consumer for consumer in consumers if consumer.fits and _waits_only_for(replay, consumer, bare)
    ]

    if fitted:  # an add that misreads one operand is at fault itself
        consumers = [
            c for c in consumers if any(n.op in LINEAR for n in replay.graph.between(replay.placed, c.name))
        ]

    def faults(option: Pair) -> float:
        moved, total = replay.moved(bare, option), 0.0
        for consumer in consumers:
            expected = _expected(moved, consumer.name)
            theirs = (
                scaled(consumer, partial(np.asarray, expected), scene.options)
                if expected is not None
                else consumer
            )
            if theirs.grid and expected is not None and expected.shape == theirs.shape:
                off = misfit(theirs, expected)
                total += 1 if off >= 1 else min(off + _oddness(moved, theirs), 1)
        return total

    usual = _usual_step(replay, pair)
    if (fitted and faults(pair) < 1) or not usual:
        return pair, fitted
    steps = {usual * 2.0**k for k in range(-2, 4)} - {pair.grid.step if fitted and pair.grid else 0}
    guesses = [replace(bare, scale=Quant((step,), (0,)), scaling="guessed") for step in sorted(steps)]
    costs = {option: faults(option) for option in (pair, *guesses)}
    best = min(
        costs, key=lambda o: costs[o] + _oddness(replay, o) + (o is not pair) * (0.95 if fitted else 0.01)
    )
    others = (cost for option, cost in costs.items() if option.scale != best.scale)
    return best, fitted or min(others) > costs[best] + 0.4


def _under_a_mistake(scene: Scene, bare: Pair, guess: Pair) -> Pair:
    """The layer fits a scale once the model makes the port's mistake."""
    replay, integers = scene.replay, bare.values().astype(np.float32)
    inside = (integers > integers.min()) & (integers < integers.max())
    moved = replay.moved(bare, guess)
    check = survey(moved, guess, scene.options)
    if not check.judgement or inside.sum() < 8:
        return guess

    scene.replay = moved
    evidence = scene.evidence(check, moved.segment(guess.name))
    scene.replay = replay

    def distance(output: Array) -> float:
        """Of two mistakes that differ by a gain, that is nearer which leaves the more usual scale."""
        cosine = measure(integers[inside], output[inside]).cosine if output.shape == integers.shape else 0
        if cosine < 0.9:
            return math.inf
        return math.sqrt(1 - cosine**2) * (1 + _oddness(replay, scaled(bare, lambda: output, scene.options)))

    output = scene.diagnosis.guesses.nearest(evidence, distance, scene.options.budget / 2)
    return guess if output is None else scaled(bare, lambda: output, scene.options)


def _waits_only_for(replay: Replay, consumer: Pair, pair: Pair) -> bool:
    fed = {name for node in replay.graph.between(replay.placed, consumer.name) for name in node.inputs}
    others = (replay.placed[name] for name in fed - {pair.name} if name in replay.placed)
    return consumer.fixed_point and not any(other.fixed_point and not other.grid for other in others)


def _usual_step(replay: Replay, pair: Pair) -> float:
    """The finest power of two at which the reference's tensor fits, which is how a porter chooses."""
    values = replay.reference.value(pair.name)
    return power_above(values) / (pair.grid.limits[1] + 1) if values is not None and pair.grid else 0.0


def _oddness(replay: Replay, pair: Pair) -> float:
    """A porter has seen more inputs than this one, so twice the usual step is no surprise."""
    usual, nodes = _usual_step(replay, pair), replay.graph.between(replay.placed, pair.name)
    if not usual or not pair.grid or not any(node.op in (*LINEAR, "Add") for node in nodes):
        return 0.0  # a pool keeps its input's scale
    bits = math.log2(pair.grid.step / usual)
    return 0.3 * max(-bits, bits - 1, 0) + 0.02 * max(bits, 0)


def _quantised_twin(replay: Replay, name: str) -> Slot | None:
    """A quantised model's float input or output has a twin of integers, which an integer port holds."""
    graph = replay.graph
    after, before = graph.following(name, "Identity"), graph.producer[name]
    twin = after.output if after else before.inputs[0] if before.op == "Identity" else ""
    return replay.reference.slots.get(twin) if twin in graph.grids and twin not in replay.placed else None


def _expected(replay: Replay, name: str) -> Array | None:
    try:
        return replay.segment(name).output
    except ReplayError:
        return replay.reference.value(name)
