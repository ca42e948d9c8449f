"""A mistake is proved at a layer only if that dump, and the one before it, are surely placed."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import structs

from aligner.engine.check import Check
from aligner.model.graph import Graph
from aligner.pairing.outcome import AMBIGUOUS, BY_ORDER, BY_SIZE, inferred
from aligner.pairing.pair import Unpaired
from aligner.trace.tensor import Tensor

_UNARY_LEFT_OUT = ("activation.missing", "norm.missing")
_LEFT_OUT = (*_UNARY_LEFT_OUT, "residual.missing")


def withhold_proofs(
    checks: Sequence[Check], tensors: Sequence[Tensor], unpaired: Sequence[Unpaired], graph: Graph
) -> None:
    open_ = {entry.tensor.name for entry in unpaired if AMBIGUOUS in entry.why}
    before = {later.name: earlier.name for earlier, later in pairwise(tensors) if earlier.name in open_}
    by_name = {check.pair.name: check for check in reversed(checks)}
    unexplained = [c for c in checks if c.finding and c.finding.cause == "unknown"]
    unconfirmed = {name for check in unexplained for name in check.feeds}
    for check in checks:
        if not (proved := check.finding) or proved.confidence != "proved":
            continue
        if dump := before.get(check.names[0]) or _unsure_feed(check, by_name, graph):
            advice = f"It may be born in {dump} already. Pair that dump to know."
        elif proved.cause in _LEFT_OUT and inferred(check.pair.matched) and check.pair.name in unconfirmed:
            advice = "The dump may as well be from before that step. Pair it to know."
        else:
            continue
        also = tuple(structs.replace(other, confidence="likely") for other in proved.also)
        check.finding = structs.replace(proved, confidence="likely", advice=advice, also=also)


def _unsure_feed(check: Check, checks: Mapping[str, Check], graph: Graph) -> str | None:
    """A dump that is taken for the input of a step that seems left out may be that step's output."""
    assert check.finding
    for feed in (checks[name] for name in check.feeds if name in checks):
        if feed.finding and feed.finding.cause != "unknown":
            continue
        readers = (node for node in graph.consumers[feed.pair.name] if node.output != check.pair.name)
        left_out = check.finding.cause in _UNARY_LEFT_OUT and any(
            n.name in check.finding.nodes for n in readers
        )
        guessed = not feed.finding and feed.pair.matched in (BY_ORDER, BY_SIZE)
        if guessed or (left_out and inferred(feed.pair.matched)):
            return feed.names[0]
    return None
