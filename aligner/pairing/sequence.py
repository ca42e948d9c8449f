"""Pairing dumps that are in execution order, by a beam search.

Each hypothesis says which layers the dumps so far are. The next dump is held against a replay on those
dumps, so a faulty layer is known by its consumer, and a stray file by the layers that do without it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from aligner.model.node import COPIES
from aligner.pairing.dump import Dump
from aligner.pairing.expected import Expectations, Placement, Supposed, merit
from aligner.pairing.habits import COPY, OUT_OF_ORDER, RESIZED, STRAY, Outlook
from aligner.pairing.hypothesis import MARGIN, Doubts, Hypothesis, survivors
from aligner.pairing.misfits import cut_short, resized
from aligner.pairing.sketch import CLEAR, DEAD, LIKE, Likeness
from aligner.trace.tensor import Array

_LEFT_OUT = 7.0  # the cost of an in-place step that the port did not make
_BIAS_LEFT_OUT = 3.0  # hardly a port dumps a product before its bias
_MIXED_UP = 4.0  # of a layer that holds what its twin should
_OTHER_WAY = 3.0  # of a type or layout that differs from the last dump's
_REPEATED = 4.0  # of a layer whose output is an earlier dump over again


def follow(
    dumps: Sequence[Dump],
    named: Mapping[Dump, int],
    given: Mapping[int, Placement],
    front: int,
    expectations: Expectations,
    outlook: Outlook,
    harmless: Container[Dump],
) -> tuple[dict[int, Placement], Doubts]:
    """`named` dumps are known layers, but have their place in the order. `given` ones are outside it.

    The port is known to be right after each of the `harmless` dumps, so none of them is a faulty layer.
    """
    root = Hypothesis(None, None, None, 0.0, front, placed=dict(given), taken=sum(1 << s for s in given))
    for reading in (p.reading for p in given.values() if p.reading and p.likeness.near):
        root.dtype = reading.dtype
        root.channel_last = root.channel_last if reading.channel_last is None else reading.channel_last
    likely = sum(1 << slot for slot in np.flatnonzero(outlook.chance > 0.5).tolist())
    reserved = sum(1 << slot for slot in set(named.values()))
    beam = [root]
    for row, dump in enumerate(dumps):
        step = _Step(dump, row, named.get(dump), expectations, outlook, likely, reserved, dump in harmless)
        beam = step.advance(beam)
    for rival in beam[1:]:
        if rival.rank < beam[0].rank + CLEAR:
            beam[0].doubt(rival)
    return beam[0].placed, beam[0].doubts


@dataclass
class _Step:
    """From the hypotheses before a dump to those after it."""

    dump: Dump
    row: int
    named: int | None
    expectations: Expectations
    outlook: Outlook
    likely: int
    reserved: int
    harmless: bool

    def __post_init__(self) -> None:
        self.network = self.expectations.network

    def advance(self, beam: Sequence[Hypothesis]) -> list[Hypothesis]:
        children: list[Hypothesis] = []
        found: tuple[Hypothesis, int] | None = None
        for parent in beam:
            supposed = Supposed(self.expectations, parent.placed)
            children += self._placed(parent, self._mixed_up(parent, supposed))
            if found and not _is_sounder(parent, found[0].parent):
                children += self._alongside(parent, supposed, *found)
                continue
            ours = list(self._children(parent, supposed, leading=parent is beam[0]))
            children += ours
            exact = [c for c in ours if c.placement and c.placement.likeness.exact and c.placement.reading]
            if exact and not self.dump.original and not found:
                best = min(exact, key=lambda child: child.rank)
                found = best, supposed.key(best.slot or 0)
        return survivors(children, self.network)

    def _alongside(
        self, parent: Hypothesis, supposed: Supposed, best: Hypothesis, key: int
    ) -> Iterator[Hypothesis]:
        """A better hypothesis matched exactly. This one goes on if it is as good, or differs elsewhere."""
        assert best.placement and best.parent
        slot = best.placement.slot
        if not parent.taken >> slot & 1 and (
            supposed.key(slot) == key or parent.rank < best.parent.rank + 2 * CLEAR
        ):
            yield from self._placed(parent, self._read(parent, supposed.placements(self.dump, slot)))

    def _children(self, parent: Hypothesis, supposed: Supposed, leading: bool) -> Iterator[Hypothesis]:
        options: list[Placement] = []
        for slot in self._candidates(parent, leading) if self.named is None else [self.named]:
            ours = supposed.placements(self.dump, slot)
            options += self._read(parent, ours)
            if any(placement.likeness.exact for placement in ours) and not self.dump.original:
                break
        best = max(options, key=merit, default=None)
        if best and best.likeness.near and not self.dump.original:
            kept = [p for p in options if p.likeness.near]
            yield from self._placed(parent, [*kept, *self._left_out(parent, supposed, best)])
            return
        yield from self._placed(parent, options)
        if self.named is None:
            yield self._child(parent, None, COPY if self.dump.original else STRAY, parent.front)
        if not self.dump.original or self.named is not None:
            yield from self._misfits(parent, supposed, options, leading)

    def _read(self, parent: Hypothesis, placements: Sequence[Placement]) -> list[Placement]:
        """Of the readings as one layer: the best, and those that keep to the port's ways."""
        best = max(placements, key=merit, default=None)
        if best and best.likeness.near and not self._change(parent, best):
            return [best]
        return [p for p in placements if p is best or not self._change(parent, p)]

    def _left_out(self, parent: Hypothesis, supposed: Supposed, best: Placement) -> Iterator[Placement]:
        """The dump is right so far. But a port that forgets a ReLU, or a transpose, hands on just that."""
        cost = _BIAS_LEFT_OUT if self.network.gets_a_bias(best.slot) else _LEFT_OUT
        least = Likeness(best.likeness.gain - cost)
        for slot in (best.slot, *(self.network.in_place(best.slot) if self.named is None else ())):
            if slot != best.slot and (parent.taken | self.reserved) >> slot & 1:
                return
            chance = self.outlook.chance
            fused = chance[slot] < 0.1 and any(chance[later] > 0.5 for later in self.network.in_place(slot))
            if fused and slot != best.slot:
                continue  # the port's next dump will show it
            for placement in self._read(parent, supposed.placements(self.dump, slot)):
                if not placement.likeness.near:
                    yield placement._replace(likeness=max(least, placement.likeness))
                elif slot != best.slot:
                    yield placement

    def _mixed_up(self, parent: Hypothesis, supposed: Supposed) -> Iterator[Placement]:
        """The dump has V's values. But it is Q, if the port has their weights swapped and keeps the order."""
        for slot in self._next(parent) if self.network.twins and self.named is None else ():
            twins = self.network.twins.get(slot, ())
            if any(twin < slot and not parent.taken >> twin & 1 for twin in twins):
                continue
            theirs = max(filter(None, (supposed.best(self.dump, t) for t in twins)), key=merit, default=None)
            if theirs and theirs.likeness.near and not self.dump.original:
                yield theirs._replace(slot=slot, likeness=Likeness(theirs.likeness.gain - _MIXED_UP))

    def _misfits(
        self, parent: Hypothesis, supposed: Supposed, fitting: Sequence[Placement], leading: bool
    ) -> Iterator[Hypothesis]:
        if self.named is not None and fitting:
            return
        slots = self._next(parent) if self.named is None else [self.named]
        usual = any(placement.slot in slots for placement in fitting)
        if usual and not leading:
            return
        for slot in slots:
            if any(placement.slot == slot for placement in fitting):
                continue
            if leading and (short := cut_short(self.dump, slot, supposed)):
                yield from self._placed(parent, [short], RESIZED)
            form = (parent.resized and supposed.expected(slot)) or (self.network.forms[slot],)
            others = [p for p in resized(self.dump, slot, form[0]) if not self._change(parent, p)]
            if self.network.sources[slot]:
                yield from self._placed(parent, others, RESIZED * (1 + usual) / (1 + parent.resized))
            if self.named is not None or len(self.dump.tensor.shape or ()) < 2:
                yield from self._placed(parent, [Placement(self.dump, slot, None)], STRAY)

    def _next(self, parent: Hypothesis) -> list[int]:
        """The layers that the port reaches without passing over many that it would dump."""
        passed = self.outlook.passed
        stop = min(int(passed.searchsorted(passed[parent.front] + STRAY)), parent.front + 32, passed.size - 1)
        return [s for s in range(parent.front, stop) if not (parent.taken | self.reserved) >> s & 1]

    @cached_property
    def _onward(self) -> Array:
        return self.outlook.onward(self.row)

    def _candidates(self, parent: Hypothesis, leading: bool) -> Iterator[int]:
        """The most promising first, since an exact match ends the search."""
        seen, passed = parent.taken | self.reserved, parent.taken & (1 << parent.front) - 1
        for slot in self._promising(parent, leading):
            # A dump that comes after one computed from it is out of the series, and is placed later.
            overtaken = self.network.graph and self.network.descendants[slot] & passed
            if not seen >> slot & 1 and not overtaken:
                seen |= 1 << slot
                yield slot

    def _promising(self, parent: Hypothesis, leading: bool) -> Iterator[int]:
        front, onward, costs = parent.front, self._onward[parent.front :], self.outlook.costs[self.row]
        if parent.resized:
            yield from self._next(parent)
        if onward.size and (least := onward[step := int(onward.argmin())]) < np.inf:
            yield front + step
            good = np.flatnonzero(onward < least + MARGIN / (1.5 if leading else 3))
            yield from (good[: 64 if leading else 16] + front).tolist()
        if costs.min() < -STRAY:
            yield int(costs.argmin())
        start = max(front - 128, 0)
        fitting = (np.flatnonzero(np.isfinite(costs[start : front + 128])) + start).tolist()
        ahead = [slot for slot in fitting if slot >= front]
        yield from ahead[: 6 if leading else 2]
        if self.network.graph:
            unread = (s for s in fitting if s < front and not self.network.descendants[s] & parent.taken)
            yield from [slot for slot in unread if not parent.taken >> slot & 1][:24]
            yield from [slot for slot in ahead[:48] if self._on_other_branch(parent, slot)][:12]

    def _on_other_branch(self, parent: Hypothesis, slot: int) -> bool:
        """Whether the port could run this layer now, before others that it usually dumps."""
        between = self.likely & ~parent.taken & (1 << slot) - (1 << parent.front)
        return bool(between) and not between & self.network.ancestors[slot]

    def _placed(
        self, parent: Hypothesis, placements: Iterable[Placement], extra: float = 0.0
    ) -> Iterator[Hypothesis]:
        passed = self.outlook.passed
        for placement in placements:
            slot, cost = placement.slot, extra + self._change(parent, placement) - merit(placement)
            if placement.unscaled and placement.reading and placement.reading.dtype == parent.dtype:
                cost -= placement.reading.cost  # integers were a surprise only the first time
            right = placement.likeness.near or placement.likeness == DEAD
            if self.dump.original:  # its likeness was counted once already
                cost += placement.likeness.gain + _REPEATED * (not right)
            if not (self.dump.original and right and self.network.ops[slot] in COPIES):
                cost += self.outlook.placing.item(slot)
            wrong = not right and (self.dump.original or merit(placement) < LIKE)
            if wrong and self.harmless and self.named is None:
                cost += 2 * STRAY
            if slot >= parent.front:
                yield self._child(
                    parent, placement, cost + passed.item(slot) - passed.item(parent.front), slot + 1
                )
            if slot < parent.front or self._on_other_branch(parent, slot):
                refund = passed.item(slot + 1) - passed.item(slot)
                yield self._child(parent, placement, cost + OUT_OF_ORDER - refund, parent.front)

    def _change(self, parent: Hypothesis, placement: Placement) -> float:
        reading = placement.reading
        if reading is None:
            return 0.0
        retyped = parent.dtype is not None and reading.dtype not in (parent.dtype, self.dump.tensor.dtype)
        turned = {parent.channel_last, reading.channel_last} == {True, False}
        return _OTHER_WAY * (retyped + turned)

    def _child(self, parent: Hypothesis, placement: Placement | None, cost: float, front: int) -> Hypothesis:
        child = Hypothesis(
            parent, self.dump, placement, parent.cost + cost, front,
            parent.dtype, parent.channel_last, parent.resized, parent.doubts,
        )  # fmt: skip
        child.rank = child.cost + self.outlook.rest.item(self.row + 1, front)
        # Many ports take the input in one type and order, and work in another.
        if placement and (reading := placement.reading) and self.network.sources[placement.slot]:
            child.dtype = reading.dtype
            child.channel_last = parent.channel_last if reading.channel_last is None else reading.channel_last
            child.resized = reading.shape != self.network.forms[placement.slot].shape
        return child


def _is_sounder(parent: Hypothesis, leader: Hypothesis | None) -> bool:
    """Whether it is nearly as good, and takes the last dump for zeros that the leader takes for a fault."""
    if not leader or not leader.placement or not parent.placement or parent.rank > leader.rank + CLEAR:
        return False
    return parent.placement.likeness == DEAD != leader.placement.likeness
