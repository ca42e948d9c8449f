"""One account of which layers the dumps so far are, and the choice of those worth going on with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from aligner.pairing.dump import Dump
from aligner.pairing.expected import Placement
from aligner.pairing.network import Network
from aligner.pairing.sketch import CLEAR

MARGIN = 22.0
"""How far behind the best a hypothesis may fall: about what one exact match gains."""
_WIDTH = 12  # hypotheses
_STRAYS = 6  # in a row

Doubts = Mapping[Dump, frozenset[int | None]]
"""The other layers that a dump could be; None for no layer."""


@dataclass(eq=False)
class Hypothesis:
    parent: Hypothesis | None
    dump: Dump | None
    placement: Placement | None
    cost: float
    front: int
    dtype: str | None = None
    channel_last: bool | None = None
    resized: bool = False
    doubts: Doubts = field(default_factory=dict)
    taken: int = 0
    open_: tuple[Placement, ...] = ()
    """The placements that later dumps may still be computed from."""
    placed: dict[int, Placement] = field(default_factory=dict)
    rank: float = 0.0

    @property
    def slot(self) -> int | None:
        return self.placement.slot if self.placement else None

    @property
    def is_waiting(self) -> bool:
        """Whether it takes the last few dumps for strays, and has a sure pair before them."""
        step = self
        for _ in range(_STRAYS):
            if step.placement or step.parent is None:
                return step is not self and (step.placement is None or step.placement.likeness.near)
            step = step.parent
        return False

    def doubt(self, rival: Hypothesis) -> None:
        """Remember where a rival that is about as good differs."""
        doubts = dict(self.doubts)
        ours: Hypothesis | None = self
        theirs: Hypothesis | None = rival
        while ours and theirs and ours is not theirs and ours.dump:
            others = {theirs.slot, *rival.doubts.get(ours.dump, ())} - {ours.slot}
            if others and not (ours.placement and ours.placement.likeness.exact):
                doubts[ours.dump] = doubts.get(ours.dump, frozenset()) | others
            ours, theirs = ours.parent, theirs.parent
        self.doubts = doubts


def survivors(children: list[Hypothesis], network: Network) -> list[Hypothesis]:
    """Hypotheses that can only go on alike are merged into the best of them."""
    children.sort(key=lambda child: child.rank)
    waiting = next((child for child in children if child.is_waiting), None)  # kept, however far behind
    kept: dict[object, Hypothesis] = {}
    for child in children:
        parent, new = child.parent, child.placement
        assert parent
        if child.rank > children[0].rank + MARGIN and child is not waiting:
            continue
        recent = (*parent.open_, new) if new else parent.open_
        child.open_ = (
            *(p for p in recent[:-2] if network.reach(p.slot) >= child.front),
            *recent[-2:],
        )
        state = child.front, child.dtype, child.channel_last, tuple((*p[:3], p.scale) for p in child.open_)
        better = kept.get(state) or (children[0] if len(kept) >= _WIDTH and child is not waiting else None)
        if better is None:
            kept[state] = child
            child.placed = {**parent.placed, new.slot: new} if new else parent.placed
            child.taken = parent.taken | (1 << new.slot if new else 0)
        elif child.rank < better.rank + CLEAR:
            better.doubt(child)
    for child in children:
        assert child.parent
        child.parent.placed = {}  # only the newest hypotheses need theirs
    return list(kept.values())
