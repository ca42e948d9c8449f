"""What a search has shown of each dump: its layer and how that is known, or why it has none."""

from collections.abc import Container, Mapping

from aligner.pairing.dump import Dump
from aligner.pairing.expected import Expectations, Placement, merit
from aligner.pairing.hypothesis import Doubts
from aligner.pairing.outcome import AMBIGUOUS, BY_LIKENESS, BY_ORDER, BY_SIZE, Match, Outcome, same_bytes
from aligner.pairing.sketch import LIKE
from aligner.trace.naming import some

_BY_CONSUMER = "next layer"


class Conclusions:
    def __init__(
        self,
        expectations: Expectations,
        placed: Mapping[int, Placement],
        doubts: Doubts,
        in_order: Container[Dump],
    ) -> None:
        self.network, self.doubts, self.in_order = expectations.network, doubts, in_order
        self.by_dump = {placement.dump: placement for placement in placed.values()}
        self.by_name = {self._name(slot): placement for slot, placement in placed.items()}

    def about(self, dump: Dump) -> Outcome:
        placement, name = self.by_dump.get(dump), dump.tensor.name
        rivals = frozenset() if placement and placement.mistaken else self.doubts.get(dump, frozenset())
        slots = {slot for slot in rivals if slot is not None and not (placement and self._holds(slot, dump))}
        if placement is None and dump.original:
            return self._as_a_copy(name, dump.original)
        if placement is None or self._is_idle(placement):
            nothing = f"{name} pairs with no tensor of the reference, by name or by content."
            return self._ambiguous(name, slots, or_none=True) or nothing
        how, near = self._how(placement), placement.likeness.near
        slot = self._plainest(placement, confirmed=near or how == _BY_CONSUMER)
        slots = {other for other in slots if not self.network.are_equal(slot, other)}
        certain = near or how == _BY_CONSUMER or self._either_side_of_a_relu({slot, *slots})
        if certain:
            slots = {s for s in slots if self.network.unmoved(s) != self.network.unmoved(slot)}
            # Steps that leave its values as they are make no rivals; the last one has the others behind it.
            steps = {
                s for s in slots if self.network.same_step(slot, s) and self._name(s) not in self.by_name
            }
            slot, slots = slot if near else max([slot, *steps]), slots - steps
        stray = None in rivals and not certain and not self.network.is_output(slot)
        ambiguous = self._ambiguous(name, {slot, *slots}, or_none=stray)
        return ambiguous or Match(self._name(slot), how, near and not dump.original)

    def is_weak(self, dump: Dump) -> bool:
        """Whether neither its own values nor its consumer's say which layer it is."""
        placement = self.by_dump.get(dump)
        if dump.original or placement is None:
            return not dump.original and dump in self.doubts
        confirmed = self._how(placement) == _BY_CONSUMER and placement.slot not in self.network.inner
        rivals = (self._name(slot) for slot in self.doubts.get(dump, ()) if slot is not None)
        confirmed = confirmed and self.by_name.keys().isdisjoint(rivals)  # an add takes both operands alike
        alike = merit(placement) > 3 * LIKE and not placement.unscaled and dump not in self.doubts
        return bool(placement.reading) and not (placement.likeness.near or confirmed or alike)

    def _as_a_copy(self, name: str, original: Dump) -> Outcome:
        outcome, theirs = self.about(original), original.tensor.name
        if isinstance(outcome, Match):
            return Match(outcome.slot, f"copy of {theirs}")
        return f"{name} is a copy of {theirs}, which has no pair."

    def _is_idle(self, placement: Placement) -> bool:
        """Integers that resemble nothing, and that the next layer does without."""
        unlike = placement.unscaled and not placement.feeds and merit(placement) < 0
        return unlike and self._next_is_near(placement)

    def _plainest(self, placement: Placement, confirmed: bool) -> int:
        """Its slot, or the one beside it that a port is likelier to hold."""
        slot = placement.slot
        if self.network.forms[slot].heads and placement.reading and placement.reading.axes:
            plain = self.network.as_it_lies(slot)
            slot = slot if self._name(plain) in self.by_name else plain
        if not confirmed and self.network.gets_a_bias(slot):
            (biased,) = self.network.readers[slot]  # a wrong bias makes it more like the bare product
            slot = slot if self._name(biased) in self.by_name else biased
        return slot

    def _either_side_of_a_relu(self, slots: set[int]) -> bool:
        """Both serve the consumer alike, and most ports fuse the two."""
        rectified = len(slots) == 2 and self.network.ops[max(slots)] in ("Relu", "Clip")
        return rectified and self.network.sources[max(slots)] == [min(slots)]

    def _holds(self, slot: int, dump: Dump) -> bool:
        """Whether another dump with the same bytes is that layer, so that it makes no odds which is which."""
        other = self.by_name.get(self._name(slot))
        return bool(other and other.dump is not dump and same_bytes(other.dump.tensor, dump.tensor))

    def _ambiguous(self, name: str, slots: set[int], or_none: bool) -> str | None:
        names = [self._name(slot) for slot in sorted({*map(self.network.original, slots)})]
        if len(names) + or_none < 2:
            return None
        listed = f"{names[0]} or {[*names, 'no layer'][1]}" if len(names) < 3 else f"any of {some(names)}"
        return f"{name} could be {listed}. {AMBIGUOUS}"

    def _how(self, placement: Placement) -> str:
        if placement.mistaken:
            return "mistake"
        if placement.likeness.near:
            return "replay" if placement.replayed else "content"
        if placement.feeds and self._next_is_near(placement):
            return _BY_CONSUMER
        if merit(placement) > LIKE:
            return BY_LIKENESS
        return BY_ORDER if placement.dump in self.in_order else BY_SIZE

    def _next_is_near(self, placement: Placement) -> bool:
        graph = self.network.graph
        following = graph.next_known(self.by_name, self._name(placement.slot)) if graph else ()
        return any(self.by_name[other].likeness.near for other in following)

    def _name(self, slot: int) -> str:
        return self.network.slots[slot].name
