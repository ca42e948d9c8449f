"""A port that was recorded from a model of its own. Nobody chose its taps: it holds every tensor."""

from dataclasses import replace
from typing import Any

from aligner.engine.check import Check
from aligner.engine.comparison import Comparison
from aligner.engine.options import Options
from aligner.engine.sample import Compared
from aligner.model.graph import Graph
from aligner.model.node import LINEAR
from aligner.pairing.outcome import inferred
from aligner.trace.tensor import Sample, Trace

_NORM = "BatchNormalization"


class WholeModelComparison(Comparison):
    """A converter adds and fuses nodes, so a tensor that the reference lacks is no gap.

    Any error in it reaches a later one, and the outputs must still pair.
    """

    def __init__(self, ref: Trace, port: Trace, graph: Graph | None, options: Options, **facts: Any) -> None:
        ops = {tensor.op for tensor in ref.sample(0).tensors} if ref.count else set()
        if not ops.isdisjoint(LINEAR) and _NORM not in ops:
            port = _as_if_folded(port)
        note = (
            f"Where {port.origin} has tensors that the reference lacks, those that follow them are checked."
        )
        if ref.count and port.count and _names(port) - _names(ref):
            port = replace(port, notes=[*port.notes, note])
        super().__init__(ref, port, graph, options, **facts)

    def sample(self, *args: Any, **kwargs: Any) -> Compared:
        compared = super().sample(*args, **kwargs)
        missed = [u for u in compared.unpaired if u.tensor.damage or u.tensor.name in self.port.outputs]
        return replace(compared, checks=[c for c in compared.checks if not _is_foreign(c)], unpaired=missed)


def _is_foreign(check: Check) -> bool:
    """It was paired for want of anything better, and what follows is right without it."""
    return bool(check.finding and check.finding.cause == "dump.unread" and inferred(check.pair.matched))


def _as_if_folded(port: Trace) -> Trace:
    """Without the tensors before BatchNorm: in a folded reference their names stand for those after it."""

    def sample(index: int) -> Sample:
        whole = port.sample(index)
        following = [*(tensor.op for tensor in whole.tensors[1:]), ""]
        pairs = zip(whole.tensors, following, strict=False)
        return replace(whole, tensors=[t for t, op in pairs if t.op not in LINEAR or op != _NORM])

    return replace(port, sample=sample)


def _names(trace: Trace) -> set[str]:
    return {tensor.name for tensor in trace.sample(0).tensors}
