"""A mistake is proved at a layer only if the dump before it is surely placed: it may be born there."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import structs

from aligner.engine.check import Check
from aligner.model.graph import Graph
from aligner.pairing.outcome import AMBIGUOUS, BY_ORDER, BY_SIZE, inferred
from aligner.pairing.pair import Unpaired
from aligner.trace.tensor import Tensor


def withhold_proofs(
    checks: Sequence[Check], tensors: Sequence[Tensor], unpaired: Sequence[Unpaired], graph: Graph
) -> None:
    open_ = {entry.tensor.name for entry in unpaired if AMBIGUOUS in entry.why}
    before = {later.name: earlier.name for earlier, later in pairwise(tensors) if earlier.name in open_}
    by_name = {check.pair.name: check for check in reversed(checks)}
    for check in checks:
        proved = check.finding if check.finding and check.finding.confidence == "proved" else None
        if proved and (dump := before.get(check.names[0]) or _unsure_feed(check, by_name, graph)):
            advice = f"It may be born in {dump} already. Pair that dump to know."
            also = tuple(structs.replace(other, confidence="likely") for other in proved.also)
            check.finding = structs.replace(proved, confidence="likely", advice=advice, also=also)


def _unsure_feed(check: Check, checks: Mapping[str, Check], graph: Graph) -> str | None:
    """A dump that looks right before an activation may be one after it, in a port that leaves it out."""
    assert check.finding
    for feed in (checks[name] for name in check.feeds if name in checks and not checks[name].finding):
        readers = (node for node in graph.consumers[feed.pair.name] if node.output != check.pair.name)
        left_out = check.finding.cause == "activation.missing" and any(
            node.name in check.finding.nodes for node in readers
        )
        if feed.pair.matched in (BY_ORDER, BY_SIZE) or (left_out and inferred(feed.pair.matched)):
            return feed.names[0]
    return None
