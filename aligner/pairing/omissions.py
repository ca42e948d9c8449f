"""A dump that equals the value before some step is the value after it, if the port left that step out."""

import itertools
from collections.abc import Container, Mapping, Sequence

from aligner.pairing.dump import Dump
from aligner.pairing.expected import Expectations, Placement, Supposed, merit
from aligner.pairing.sketch import CLEAR

_TRIALS = 64  # for one consumer


def with_steps_left_out(
    placed: Mapping[int, Placement], free: Container[Dump], expectations: Expectations
) -> dict[int, Placement]:
    """The search follows one such dump at a time, but Q, K and V can all lack their bias at once."""
    network, placed = expectations.network, dict(placed)
    assert network.graph
    roles = list(network.roles())
    for slot in sorted(slot for slot, p in placed.items() if p.reading and not p.likeness.near):
        names = {network.slots[other].name: other for other in placed}
        read = {
            name for node in network.graph.between(names, network.slots[slot].name) for name in node.inputs
        }
        feeds = [placed[names[name]] for name in sorted(read & names.keys())]
        feeds = [feed for feed in feeds if feed.dump in free and feed.likeness.near and not feed.mistaken]
        feeds = [feed for feed in feeds if not _usual(feed.slot, placed, roles)]
        ways = [_later(feed, slot, placed, expectations) for feed in feeds]
        for moved in itertools.islice(itertools.product(*ways), _TRIALS):
            if list(moved) == feeds:
                break
            trial = {s: p for s, p in placed.items() if p not in feeds} | {p.slot: p for p in moved}
            found = Supposed(expectations, trial).best(placed[slot].dump, slot)
            clear = found and (
                found.likeness.near or (found.unscaled and merit(found) > merit(placed[slot]) + CLEAR)
            )
            if found and clear and len(trial) == len(placed):
                placed = trial | {slot: found}
                break
    return placed


def _usual(slot: int, placed: Mapping[int, Placement], roles: Sequence[tuple[str, str, str]]) -> bool:
    """Whether the port is seen to dump such a layer before its activation, and to apply that afterwards."""
    after = sorted(placed)
    alike = (pair for pair in itertools.pairwise(after) if roles[pair[0]] == roles[slot] and pair[0] != slot)
    return roles[slot][1] == "activation" and any(
        all(placed[s].likeness.near for s in pair) for pair in alike
    )


def _later(
    feed: Placement, consumer: int, placed: Container[int], expectations: Expectations
) -> list[Placement]:
    """The dump as each later step in its buffer, the furthest first, and last as it is."""
    network, supposed = expectations.network, Supposed(expectations, {})
    steps = itertools.takewhile(
        lambda s: s < consumer and s not in placed and not network.is_residual(s),
        network.in_place(feed.slot, moves=True),
    )
    later = (
        p for step in steps if network.original(step) == step for p in supposed.placements(feed.dump, step)
    )
    return [*reversed([p._replace(scale=feed.scale) for p in later if _alike(p, feed)]), feed]


def _alike(first: Placement, second: Placement) -> bool:
    """Whether the bytes are read in the same way, whatever the shape."""
    readings = (p.reading and (p.reading.dtype, p.reading.axes, p.reading.swapped) for p in (first, second))
    return len(set(readings)) == 1
