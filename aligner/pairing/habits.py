"""Order and size: which sorts of layer this port dumps, and what each way of going on would cost.

All that needs no replay is here, as an alignment of two sequences by dynamic programming.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from aligner.pairing.dump import Dump, Form
from aligner.pairing.expected import Expectations
from aligner.pairing.network import Network
from aligner.pairing.sketch import LIKE, WRONG_SIGN, opposed, rough_gains
from aligner.trace.tensor import Array

STRAY = 7.0
"""The cost of a dump that is no layer."""
COPY = 2.0
OUT_OF_ORDER = 3.0
RESIZED = 3.5
STOPPED = 6.0
"""The cost of a port that ends before the model does."""

_USUAL = {"input": 0.5, "inner": 0.08, "output": 0.95}
_FUSED = _USUAL | {"norm": 0.04, "activation": 0.08, "add": 0.7, "layer": 0.9}
_EVERY_STEP = _USUAL | {"norm": 0.3, "activation": 0.85, "add": 0.85, "layer": 0.9}
_BLOCKS = _USUAL | {"norm": 0.005, "activation": 0.01, "add": 0.02, "layer": 0.03, "inner": 0.02}
_ENDS = _USUAL | dict.fromkeys(("norm", "activation", "add", "layer", "inner"), 0.005)
_BLOCKS |= {"join": 0.9, "halfway": 0.06, "neck": 0.4, "cut": 0.2}
_HABITS = (_FUSED, _EVERY_STEP, _BLOCKS, _BLOCKS | {"halfway": 0.9}, _ENDS)
"""The chance that a port dumps a layer, by the layer's role."""


def first_look(dumps: Sequence[Dump], expectations: Expectations) -> Array:
    """The cost of each dump as each layer, against the reference; infinite where the size is wrong."""
    network = expectations.network
    costs = np.full((len(dumps), len(network.slots)), np.inf, np.float32)
    groups: dict[Form, list[int]] = defaultdict(list)
    for slot, form in enumerate(network.forms):
        groups[form].append(slot)
    for form, slots in groups.items():
        rows = [row for row, dump in enumerate(dumps) if dump.fits(form)]
        if not rows:
            continue
        ours = [(row, *entry) for row in rows for entry in dumps[row].sketches(form).items()]
        count = ours[0][2].direction.size
        theirs = [expectations.recorded(slot) for slot in slots]
        directions = np.array([s.direction if s else np.zeros(count) for s in theirs], np.float32)
        negative = np.array([s.negative if s else np.nan for s in theirs])
        signs = {share: opposed(share, negative) * np.float32(WRONG_SIGN) for share in (0.0, 1.0)}
        columns = np.array(slots) if len(slots) < len(network.slots) else slice(None)
        for start in range(0, len(ours), 64):  # blocks that fit the cache
            block = ours[start : start + 64]
            cosines = np.array([sketch.direction for *_, sketch in block], np.float32) @ directions.T
            for (row, reading, sketch), gains in zip(block, rough_gains(cosines, count), strict=True):
                sign = signs.get(1.0 if sketch.negative > 0.1 else sketch.negative, 0)
                costs[row, columns] = np.minimum(costs[row, columns], sign + reading.cost - gains)
    return costs


@dataclass(frozen=True)
class Outlook:
    """`front` is the first layer that the port has not yet passed."""

    chance: Array
    """That each layer is dumped."""
    placing: Array
    passed: Array
    """By front: the cost of every layer before it going without a dump."""
    rest: Array
    """By dump and front: the least cost of that dump and all later ones."""
    costs: Array

    def onward(self, row: int) -> Array:
        """The least cost of the whole rest, by the layer that this dump is, counted from front 0."""
        onward: Array = self.passed[:-1] + self.placing + self.costs[row] + self.rest[row + 1, 1:]
        return onward


def outlook(
    network: Network,
    dumps: Sequence[Dump],
    costs: Array,
    taken: Collection[int],
    front: int,
    seen: Collection[int] = (),
) -> Outlook:
    """Start from each usual habit, learn the port's own, and keep the best.

    It is learnt from the layers that an earlier search has `seen` dumped, or else from the best alignment.
    """
    costs = costs.copy()
    for row, dump in enumerate(dumps):
        if dump.original:  # it resembles what its original resembles
            costs[row, np.isfinite(costs[row])] = COPY / 2
        elif np.isinf(costs[row]).all():
            resizable = {form: bool(dump.resized(form)) for form in set(network.forms)}
            costs[row] = [RESIZED if resizable[form] else np.inf for form in network.forms]
    costs[:, list(taken)] = np.inf
    aside = [
        COPY if dump.original else min(STRAY, OUT_OF_ORDER + best if best < -LIKE else STRAY)
        for dump, best in zip(dumps, costs.min(axis=1).tolist(), strict=True)
    ]
    roles = list(network.roles())
    numbers: dict[object, int] = {}
    sorts = np.array([numbers.setdefault(role, len(numbers)) for role in roles])
    habits = [np.array([habit.get(end, habit[role]) for _, role, end in roles]) for habit in _HABITS]
    if len(dumps) + len(taken) > 4:
        habits.pop()  # it dumps more than the model's ends
    if costs.size > 1 << 20:  # so many dumps teach the habit from any start
        habits = [min(habits, key=lambda usual: abs(usual.sum() - len(dumps) - len(taken)))]

    def taught(usual: Array) -> Outlook:
        chance = _learnt(usual, sorts, seen) if seen else usual
        for _ in range(0 if seen else 1 + (len(habits) > 1)):
            path = _path(_aligned(chance, costs, aside, taken), aside, front)
            chance = _learnt(usual, sorts, [*taken, *path])
        return _aligned(chance, costs, aside, taken)

    return min(
        map(taught, habits), key=lambda o: o.passed[front] + o.placing[list(taken)].sum() + o.rest[0, front]
    )


def _learnt(usual: Array, sorts: Array, slots: Collection[int]) -> Array:
    """Each layer's chance comes from the others of its sort, so that a guess cannot confirm itself."""
    dumped = np.isin(np.arange(sorts.size), list(slots)) * 1.0
    reached = np.arange(sorts.size) <= max(slots, default=0)
    seen, hits = (np.bincount(sorts, weights)[sorts] - weights for weights in (reached * 1.0, dumped))
    return np.asarray(np.clip((hits + usual) / (seen + 1), 0.005, 0.98))


def _aligned(chance: Array, costs: Array, aside: Sequence[float], taken: Collection[int]) -> Outlook:
    placing, skipping = -np.log(chance).astype(np.float32), -np.log1p(-chance).astype(np.float32)
    skipping[list(taken)] = 0
    passed = np.concatenate([np.zeros(1, np.float32), np.cumsum(skipping)])
    rest = np.empty((len(costs) + 1, passed.size), np.float32)
    rest[-1] = np.minimum(passed[-1] - passed, STOPPED)
    reaching = passed[:-1] + placing
    for row in reversed(range(len(costs))):
        onward = reaching + costs[row]
        onward += rest[row + 1, 1:]
        least = np.fmin.accumulate(onward[::-1])[::-1] - passed[:-1]
        np.add(rest[row + 1], aside[row], out=rest[row])
        np.minimum(rest[row, :-1], least, out=rest[row, :-1])
    return Outlook(chance, placing, passed, rest, costs)


def _path(outlook: Outlook, aside: Sequence[float], front: int) -> list[int]:
    slots = []
    for row in range(len(outlook.costs)):
        onward = outlook.onward(row)[front:] - outlook.passed[front]
        if onward.size and onward[step := int(onward.argmin())] <= aside[row] + outlook.rest[row + 1, front]:
            slots.append(front + step)
            front += step + 1
        elif aside[row] < 0:
            slots.append(int(outlook.costs[row].argmin()))
    return slots
