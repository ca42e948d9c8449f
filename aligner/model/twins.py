"""A float model, and the model that a quantiser has made of it."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from aligner.model.graph import Graph


class Stored(NamedTuple):
    """A constant of two axes or more, as a model's file holds it."""

    dtype: str
    size: int

    @property
    def in_bytes(self) -> bool:
        return self.dtype in ("int8", "uint8")


def beside_twin(graph: Graph, twin: Collection[Stored]) -> Graph:
    """Knowing which weights the twin left alone. Quantisers rename and transpose, so sizes tell."""
    sizes = {each.size for each in twin if each.dtype == "float32"}
    sizes -= {each.size for each in twin if each.in_bytes}
    kept = (name for name, values in graph.constants.items() if values.ndim > 1 and values.size in sizes)
    return replace(graph, unquantised=frozenset(kept))
