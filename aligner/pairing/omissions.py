"""A dump that equals the value before some step is the value after it, if the port left that step out."""

import itertools
from collections.abc import Container, Mapping

from aligner.pairing.dump import Dump
from aligner.pairing.expected import Expectations, Placement, Supposed

_TRIALS = 64  # for one consumer


def with_steps_left_out(
    placed: Mapping[int, Placement], free: Container[Dump], expectations: Expectations
) -> dict[int, Placement]:
    """The search follows one such dump at a time, but Q, K and V can all lack their bias at once."""
    network, placed = expectations.network, dict(placed)
    assert network.graph
    for slot in sorted(slot for slot, p in placed.items() if p.reading and not p.likeness.near):
        names = {network.slots[other].name: other for other in placed}
        read = {
            name for node in network.graph.between(names, network.slots[slot].name) for name in node.inputs
        }
        feeds = [placed[names[name]] for name in sorted(read & names.keys())]
        feeds = [feed for feed in feeds if feed.dump in free and feed.likeness.near and not feed.mistaken]
        ways = [_later(feed, slot, placed, expectations) for feed in feeds]
        for moved in itertools.islice(itertools.product(*ways), _TRIALS):
            if list(moved) == feeds:
                break
            trial = {s: p for s, p in placed.items() if p not in feeds} | {p.slot: p for p in moved}
            found = Supposed(expectations, trial).best(placed[slot].dump, slot)
            if found and found.likeness.near and len(trial) == len(placed):
                placed = trial | {slot: found}
                break
    return placed


def _later(
    feed: Placement, consumer: int, placed: Container[int], expectations: Expectations
) -> list[Placement]:
    """The dump as each later step in its buffer, the furthest first, and last as it is."""
    network, supposed = expectations.network, Supposed(expectations, {})
    steps = itertools.takewhile(
        lambda s: s < consumer and s not in placed and not network.is_residual(s), network.in_place(feed.slot)
    )
    later = (
        p for step in steps if network.original(step) == step for p in supposed.placements(feed.dump, step)
    )
    return [*reversed([p._replace(scale=feed.scale) for p in later if p.reading == feed.reading]), feed]
