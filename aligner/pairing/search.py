"""Pairing by order, size and content together."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from aligner.pairing.conclusions import Conclusions
from aligner.pairing.dump import Dump, mark_copies
from aligner.pairing.expected import Expectations, Placement, Supposed, merit
from aligner.pairing.habits import STRAY, first_look, outlook
from aligner.pairing.hypothesis import Doubts
from aligner.pairing.mistaken import by_mistakes
from aligner.pairing.network import Network
from aligner.pairing.omissions import with_steps_left_out
from aligner.pairing.outcome import Outcome, Target
from aligner.pairing.scattered import Scattered
from aligner.pairing.sequence import follow
from aligner.pairing.sketch import CLEAR, LIKE
from aligner.trace.naming import natural_key
from aligner.trace.tensor import Tensor


class Search:
    def __init__(self, target: Target, tensors: Sequence[Tensor], ordered: bool) -> None:
        """`ordered` says whether the tensors are known to be in execution order."""
        self.network, self._mistaken = Network(target), target.mistaken
        most = 1024 if len(tensors) * len(target.slots) < 1 << 19 else 128
        self.expectations = Expectations(self.network, most)
        self.dumps = [Dump(tensor, most) for tensor in tensors]
        self.series = _series(self.dumps, ordered) if self.network.ordered and self.network.slots else []
        mark_copies(list(dict.fromkeys([*self.series, *self.dumps])))
        self.costs = dict(zip(self.dumps, first_look(self.dumps, self.expectations), strict=True))
        self.plain = {dump: plain for dump in self.dumps if (plain := self._plain(dump))}
        """The dumps that are near one tensor of the reference, and no other."""
        if self._disordered():
            self.series = []

    def run(self, known: Mapping[str, str]) -> dict[str, Outcome]:
        """For the tensors that are not `known`, which gives the reference's name for some."""
        index = self.network.index
        named = {d: index[known[d.tensor.name]] for d in self.dumps if known.get(d.tensor.name) in index}
        free = [dump for dump in self.dumps if dump.tensor.name not in known]
        series = [dump for dump in self.series if dump in named or dump.tensor.name not in known]
        in_series = set(series)
        placed = {slot: self._as(dump, slot) for dump, slot in named.items() if dump not in in_series}
        loose = {d: self.costs[d] for d in free if d not in in_series and not d.original}
        placed = Scattered(loose, placed, self.expectations).place(set(named.values()))
        doubts: Doubts = {}
        if not in_series.isdisjoint(free):
            placed, doubts = self._in_order(series, named, placed)
        else:
            placed |= {slot: self._as(dump, slot) for dump, slot in named.items() if dump in in_series}
        used = {placement.dump for placement in placed.values()}
        left = {d: self.costs[d] for d in free if d not in used and d not in doubts and not d.original}
        rest = Scattered(left, placed, self.expectations)
        rest.place()
        rest.place_output()
        placed = rest.placed if named or self._believable(rest.placed) else {}
        doubts = {**rest.doubts, **doubts}
        if self.network.graph:
            placed = with_steps_left_out(placed, set(free), self.expectations)
        conclusions = Conclusions(self.expectations, placed, doubts, in_series)
        for anew in (True, False):  # a mistake that a later dump shows may place an earlier one
            weak = {dump for dump in series if dump not in named and conclusions.is_weak(dump)}
            if weak and placed and self._mistaken:
                placed = by_mistakes(series, weak, placed, doubts, self.expectations, self._mistaken, anew)
                conclusions = Conclusions(self.expectations, placed, doubts, in_series)
        return {dump.tensor.name: conclusions.about(dump) for dump in free}

    def same_step(self, first: str, second: str) -> bool:
        """Whether a port may hold both tensors in one buffer, one after the other."""
        index = self.network.index
        return first in index and second in index and self.network.same_step(index[first], index[second])

    def _as(self, dump: Dump, slot: int) -> Placement:
        return Supposed(self.expectations, {}).best(dump, slot) or Placement(dump, slot, None)

    def _plain(self, dump: Dump) -> Placement | None:
        costs = self.costs[dump]
        least = costs.min(initial=np.inf)
        close = np.flatnonzero(costs < least + CLEAR).tolist()
        if len(close) > 8 or (least > -LIKE and dump.tensor.nbytes > 64):  # a few values correlate by chance
            return None
        near = [placement for slot in close if (placement := self._as(dump, slot)).likeness.near]
        return near[0] if len({self.network.original(placement.slot) for placement in near}) == 1 else None

    def _disordered(self) -> bool:
        """Whether the dumps' values refute their order."""
        slots = [self.plain[dump].slot for dump in self.series if dump in self.plain and not dump.original]
        back = [(a, b) for a, b in itertools.pairwise(slots) if b < a]
        if self.network.graph is None:
            return len(back) > len(slots) / 3
        return sum(self.network.ancestors[a] >> b & 1 for a, b in back) > max(len(slots) / 10, len(slots) > 3)

    def _in_order(
        self, series: Sequence[Dump], named: Mapping[Dump, int], given: Mapping[int, Placement]
    ) -> tuple[dict[int, Placement], Doubts]:
        """The dumps before the first fault need no replay."""
        start: list[Placement] = []
        taken = {*given, *named.values()}
        for dump in series:
            plain = self.plain.get(dump)
            if plain is None or (named[dump] != plain.slot if dump in named else plain.slot in taken):
                break
            if any(
                twin < plain.slot and twin not in taken for twin in self.network.twins.get(plain.slot, ())
            ):
                break  # the port may have them mixed up
            start.append(plain)
            taken.add(plain.slot)
        if len(start) < len(series) or not any(map(self.network.is_output, taken)):
            front = max((placement.slot for placement in start), default=0)
            reaching = (n for n, placement in enumerate(start) if self.network.reach(placement.slot) >= front)
            del start[next(reaching, 0) :]  # a ReLU may be missing after a dump that is right
        placed = {**given, **{placement.slot: placement for placement in start}}
        rest = series[len(start) :]
        if not rest:
            return placed, {}
        costs = np.array([self.costs[dump] for dump in rest])
        costs[:, list(named.values())] = np.inf
        for row, dump in enumerate(rest):
            if dump in named:
                costs[row] = np.inf
                costs[row, named[dump]] = -STRAY
        front = max((placement.slot + 1 for placement in start), default=0)

        def attempt(seen: Collection[int] = ()) -> tuple[dict[int, Placement], Doubts]:
            ahead = outlook(self.network, rest, costs, placed, front, seen)
            return follow(rest, named, placed, front, self.expectations, ahead, self._harmless(rest))

        found, doubts = attempt()
        if (
            doubts and self.network.graph
        ):  # replay has shown more of the port's habits than the first look did
            return attempt([slot for slot, placement in found.items() if placement.dump not in doubts])
        return found, doubts

    def _harmless(self, series: Sequence[Dump]) -> set[Dump]:
        """With no model to replay, a fault shows in the dumps after it. A short branch may come between."""
        if self.network.graph:
            return set()
        right = [dump in self.plain for dump in series]
        return {d for row, d in enumerate(series[:-1]) if right[-1] or right[row + 1 : row + 4] == [True] * 3}

    def _believable(self, placed: Mapping[int, Placement]) -> bool:
        """Without a single likeness, it takes most dumps and the output for this to be the model's port."""
        if any(merit(placement) > LIKE for placement in placed.values()):
            return True
        whole = [slot for slot, placement in placed.items() if placement.reading]
        return 2 * len(whole) > len(self.dumps) and any(map(self.network.is_output, whole))


def _series(dumps: Sequence[Dump], ordered: bool) -> list[Dump]:
    """The dumps whose order is known: all of them, or the most that are numbered alike."""
    names = [dump.tensor.name for dump in dumps]
    if len(dumps) == 1 or (ordered and names != sorted(names)):  # else layer_10 may precede layer_2
        return list(dumps)
    families: dict[str, list[tuple[int, Dump]]] = defaultdict(list)
    for dump in dumps:
        if match := re.match(r"([^0-9]*)([0-9]{1,18})", dump.tensor.name):
            families[match[1]].append((int(match[2]), dump))
    numbered = [family for family in families.values() if len(dict(family)) == len(family) > 1]
    series = [dump for _, dump in max(numbered, key=len, default=[])]
    if ordered and len(series) < len(dumps):
        return list(dumps)
    return sorted(series, key=lambda dump: natural_key(dump.tensor.name))
