"""Whether a port has 16-bit weights, as converters give by default: rounding the model's then mends it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aligner.engine.check import Check
from aligner.judge.conversions import CURED, drops
from aligner.judge.precision import BFLOAT16, FLOAT16, FLOAT32, Precision

if TYPE_CHECKING:
    from aligner.engine.replay import Replay

_ASKED = 5  # layers
_MENDED = 2.5  # times less error, which chance can give where few values carry the error


def narrow_weights(replay: Replay, weighted: Sequence[Check]) -> Precision | None:
    off = [c for c in weighted if c.error > 50 * FLOAT32.unit and c.replayed and not (c.blur and c.passed)]
    tables = [
        check.precision for check in weighted if check.op == "Gather" and check.rounded and check.passed
    ]
    if tables and len(off) == len(weighted):
        return tables[0]  # its rows show it outright, and no layer speaks against it
    slight = [check for check in off if check.error < 0.2]
    if not slight or 2 * len(off) <= len(weighted):
        return None
    asked = slight[:: max(len(slight) // _ASKED, 1)][:_ASKED]
    votes: Counter[Precision] = Counter()
    for check in asked:
        ways = drops(replay.segment(check.pair.name), replay.graph, replay.read(check.pair))
        precision, drop = next((both for both in ways if both[1] > _MENDED), (FLOAT32, 0))
        votes[precision] += (drop > _MENDED) + (drop > CURED)
    precision = max((FLOAT16, BFLOAT16), key=votes.__getitem__)
    return precision if 5 * votes[precision] >= 2 * len(asked) else None
