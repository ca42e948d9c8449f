"""The port's general practice in precision, from evidence. A layer that departs from it is a finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from aligner.engine.check import Check
from aligner.judge.metrics import measure
from aligner.judge.precision import BFLOAT16, FLOAT16, FLOAT32, PRECISIONS, Precision, coarsest, keep_bits
from aligner.model.folding import Linear
from aligner.model.graph import Graph
from aligner.model.node import INPUT, Node, Rewrite
from aligner.model.operators import ReplayError
from aligner.model.segment import Segment
from aligner.result import Mistake
from aligner.threads import in_parallel
from aligner.trace.tensor import Array

if TYPE_CHECKING:
    from aligner.engine.replay import Replay


def _normal_float16(weights: Array) -> Array:
    """ncnn's converter makes subnormal numbers zero."""
    return np.where(np.abs(weights) < 2.0**-14, np.float32(0), FLOAT16.round(weights))


_CONVERSIONS: Sequence[tuple[Precision, Rewrite]] = (
    (FLOAT16, FLOAT16.round),
    (FLOAT16, _normal_float16),
    (BFLOAT16, BFLOAT16.round),
    (BFLOAT16, partial(keep_bits, bits=7, truncate=True)),
)


@dataclass(frozen=True)
class Practice:
    tensors: Precision = FLOAT32
    weights: Precision = FLOAT32
    why: str = ""

    @classmethod
    def of(cls, checks: Sequence[Check], stated: str | None, replay: Replay | None = None) -> Practice:
        if stated:
            return cls(PRECISIONS[stated], PRECISIONS[stated], "as stated")
        layers = [
            c for c in checks if (c.judgement or c.rounded) and c.pair.slot.op != INPUT and not c.pair.grid
        ]
        # A layer that makes no rounding error of its own, such as a ReLU, says nothing.
        telling = [c for c in layers if c.rounded or (c.precision is FLOAT32 and c.error > 0)]
        weighted = [c for c in telling if c.weighted]
        narrow = [c for c in telling if c.rounded]
        if narrow and (
            3 * len(narrow) > len(telling) or 2 * sum(c.rounded for c in weighted) > len(weighted)
        ):
            precision = Counter(check.precision for check in narrow).most_common(1)[0][0]
            return cls(precision, precision, f"{len(narrow)} of {len(layers)} tensors are stored in 16 bits")
        if replay and (weights := _narrow_weights(replay, weighted)):
            return cls.of_weights(weights)
        return cls()

    @classmethod
    def of_weights(cls, precision: Precision) -> Practice:
        return cls(FLOAT32, precision, "rounding the model's weights reproduces the port")

    def allows(
        self, check: Check, segment: Segment, graph: Graph, feeds: Sequence[Check], stated: bool
    ) -> Precision:
        """The precision to judge a layer at. A float32 tensor may have come through 16 bits on its way."""
        hidden = stated or len(segment.nodes) > 1 or any(name not in check.feeds for name in segment.feeds)
        looked_up = (graph.producer[name].inputs[0] for name in segment.feeds if _is_lookup(name, graph))
        return coarsest(
            check.precision,
            *(feed.precision for feed in feeds if feed.rounded),
            self.weights if any(map(graph.is_parameter, (*segment.feeds, *looked_up))) else FLOAT32,
            self.tensors if hidden else FLOAT32,
        )

    def describe(self) -> str:
        if self.tensors is self.weights:
            return self.tensors.name
        return f"{self.tensors.name} with {self.weights.name} weights"


def without_subnormal_weights(segment: Segment, graph: Graph) -> Segment:
    """Losing them costs a layer of small weights more than float16's rounding does."""
    layers = _layers(segment, graph)
    return segment.edited(node for layer in layers for node in layer.rounded(_normal_float16)["folded"])


def _layers(segment: Segment, graph: Graph) -> list[Linear]:
    return [layer for node in segment.nodes if (layer := Linear.at(graph, node, segment.producer))]


def _is_lookup(name: str, graph: Graph) -> bool:
    """Rows of a table that the input's shape alone selects, as position embeddings are."""
    return name in graph.static and name in graph.producer and graph.producer[name].op == "Gather"


def stray(check: Check, port: Array, expected: Array) -> Mistake:
    """A 16-bit layer in a float32 port, which is right for 16 bits."""
    name = check.precision.name
    # Rounding the model's output gives the port's, but for values that lay on a rounding boundary.
    exact = np.mean(check.precision.round(expected) == port) > 0.98 and np.count_nonzero(port) >= 16
    return Mistake(
        cause="precision.stray",
        confidence="proved" if exact and check.replayed else "likely",
        message=(
            f"This layer is {'stored' if exact else 'computed'} in {name}; the rest of the port in float32."
        ),
        fix=f"Keep it in float32, or accept the cause, or state --precision {name}.",
        params={"port": name, "reference": "float32"},
    )


def _narrow_weights(replay: Replay, weighted: Sequence[Check]) -> Precision | None:
    """Converters round the weights by default. Most layers are then off, and rounding ours mends them."""
    off = [c for c in weighted if c.error > 50 * FLOAT32.unit and c.replayed and not (c.blur and c.passed)]
    tables = [
        check.precision for check in weighted if check.op == "Gather" and check.rounded and check.passed
    ]
    if tables and len(off) == len(weighted):
        return tables[0]  # its rows show it outright, and no layer speaks against it
    slight = [check for check in off if check.error < 0.2]
    if not slight or 2 * len(off) <= len(weighted):
        return None
    asked = slight[:: max(len(slight) // 5, 1)][:5]
    votes = Counter(_mending(replay, check) for check in asked)
    precision, count = max(((p, votes[p]) for p in (FLOAT16, BFLOAT16)), key=lambda vote: vote[1])
    return precision if count and (5 * count >= 2 * len(asked) or len(off) >= len(weighted) - 1 > 2) else None


def _mending(replay: Replay, check: Check) -> Precision | None:
    segment, port = replay.segment(check.pair.name), replay.read(check.pair)
    layers = _layers(segment, replay.graph)
    expected = segment.values[segment.target]

    def mends(precision: Precision, rounding: Rewrite) -> bool:
        ways = [layer.rounded(rounding) for layer in layers]
        folded = (
            [node for layer in ways for node in layer[way]] for way in ("folded", "folded, with the bias")
        )
        stored = ([_rounded(node, replay.graph, rounding, rank) for node in segment.nodes] for rank in (2, 1))
        for index, edits in enumerate(filter(None, chain(folded, stored))):
            with suppress(ReplayError):
                output = segment.run(edits)
                if measure(port, output).rel_l2 < check.error / 2.5:
                    return True
                # A large segment is slow, and the other ways change it about as much as the first.
                if (
                    len(layers) > 8
                    and not index
                    and not 0.25 < measure(output, expected).rel_l2 / check.error < 4
                ):
                    break
        return False

    possible = [conversion for conversion in _CONVERSIONS if check.error >= conversion[0].unit / 100]
    answers = zip(possible, in_parallel(lambda conversion: mends(*conversion), possible), strict=False)
    return next((precision for (precision, _), mended in answers if mended), None)


def _rounded(node: Node, graph: Graph, rounding: Rewrite, rank: int) -> Node:
    """The node with all its constants of at least this rank rounded: embeddings and gains too."""
    for index, name in enumerate(node.inputs):
        if graph.is_parameter(name) and graph.constants[name].ndim >= rank:
            node = node.writing(rounding) if node.op == "Gather" else node.reading(index, rounding)
    return node
