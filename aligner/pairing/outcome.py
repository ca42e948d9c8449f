"""What pairing is given, and what it makes of each dump."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aligner.model.graph import Graph
from aligner.pairing.pair import Slot
from aligner.trace.tensor import Array, Tensor

if TYPE_CHECKING:
    from aligner.model.segment import Segment

BY_MAP = "map"
BY_LIKENESS = "likeness"
BY_ORDER = "order and size"
BY_SIZE = "size"
WEAK = (BY_LIKENESS, BY_ORDER, BY_SIZE)
AMBIGUOUS = "Say which in the [pairs] table; `align pair` writes one."

Mistaken = Callable[["Segment", Callable[[Array], float], bool], Array | None]
"""A segment's output under the mistake that makes a distance least: any, or only one met before."""


@dataclass(frozen=True)
class Target:
    """What dumps are paired with."""

    slots: Sequence[Slot]
    value: Callable[[str], Array | None]
    """The reference's values, where it has them."""
    graph: Graph | None
    ordered: bool
    """Whether the slots are in execution order."""
    mistaken: Mistaken | None = None


class Match(NamedTuple):
    slot: str
    how: str
    near: bool = False
    """The values leave no doubt."""


Outcome = Match | str
"""A match, or why there is none."""


def same_bytes(first: Tensor, second: Tensor) -> bool:
    return first.nbytes == second.nbytes and np.array_equal(
        first.fetch(0, first.nbytes), second.fetch(0, second.nbytes)
    )


def inferred(matched: str) -> bool:
    """Whether neither a name nor the user's map said which layer a dump is."""
    return "name" not in matched and not matched.startswith(BY_MAP)
