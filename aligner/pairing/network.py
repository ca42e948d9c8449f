"""The layers that a dump could be, numbered in execution order, and how they hang together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from aligner.model.node import ACTIVATIONS, COPIES, INPUT, LINEAR, POINTWISE
from aligner.pairing.dump import Form
from aligner.pairing.outcome import Target
from aligner.pairing.pair import Slot

_TRANSPOSES = ("Transpose", "Heads", "MergeHeads")
_IN_PLACE = frozenset((*POINTWISE, *COPIES, "Softmax", "Where", "Mask", "ScaleScores"))


class Network:
    """Without a model, each layer is taken to feed the next. Sets of layers are the bits of an int."""

    def __init__(self, target: Target) -> None:
        self.graph = graph = target.graph
        self.value, self.ordered = target.value, target.ordered or graph is not None
        slots = [
            slot for slot in map(self._shaped, target.slots) if slot.shape is not None and all(slot.shape)
        ]
        if graph:
            slots = [slot for slot in slots if slot.name not in graph.static]
            slots.sort(key=lambda slot: graph.position[slot.name])
        self.slots = slots
        self.index = {slot.name: index for index, slot in enumerate(slots)}
        attends = bool(graph and graph.attends)
        self.forms = [
            Form(s.shape or (), s.dtype, s.unflattened, attends and len(s.shape or ()) == 4) for s in slots
        ]
        self.quantised = any(slot.grid for slot in slots)
        self.ops = [graph.producer[slot.name].op if graph else slot.op for slot in slots]

    def _shaped(self, slot: Slot) -> Slot:
        """A headerless reference is a row of values."""
        values = self.value(slot.name) if slot.shape is None else None
        return slot if values is None else replace(slot, shape=values.shape, dtype=values.dtype.name)

    @cached_property
    def sources(self) -> list[list[int]]:
        """The layers that each one reads."""
        if self.graph is None:
            return [[index - 1] if index else [] for index in range(len(self.slots))]
        read: dict[str, list[int]] = {}
        for name, node in self.graph.producer.items():
            inputs = () if name in self.graph.static else node.inputs
            found = ([self.index[n]] if n in self.index else read.get(n, []) for n in inputs)
            read[name] = list(dict.fromkeys(index for indices in found for index in indices))
        return [read[slot.name] for slot in self.slots]

    @cached_property
    def readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.slots]
        for index, sources in enumerate(self.sources):
            for source in sources:
                readers[source].append(index)
        return readers

    @cached_property
    def ancestors(self) -> list[int]:
        ancestors = [0] * len(self.slots)
        for index, sources in enumerate(self.sources):
            for source in sources:
                ancestors[index] |= ancestors[source] | 1 << source
        return ancestors

    @cached_property
    def descendants(self) -> list[int]:
        descendants = [0] * len(self.slots)
        for index in reversed(range(len(self.slots))):
            for reader in self.readers[index]:
                descendants[index] |= descendants[reader] | 1 << reader
        return descendants

    def original(self, index: int) -> int:
        """The layer that this one is a mere copy or reshape of; else itself."""
        while self.ops[index] in COPIES and self.sources[index]:
            index = self.sources[index][0]
        return index

    def unmoved(self, index: int) -> int:
        """The layer whose values this one holds, in whatever order."""
        while self.ops[index] in (*COPIES, *_TRANSPOSES) and self.sources[index]:
            index = self.sources[index][0]
        return index

    @cached_property
    def inner(self) -> set[int]:
        """The steps of a chain that spells one operation, which hardly any port dumps."""
        return {
            self.index[name] for name in (self.graph.fused_away if self.graph else ()) if name in self.index
        }

    def is_output(self, index: int) -> bool:
        """Whether nothing but copies follow it."""
        return all(self.ops[reader] in COPIES and self.is_output(reader) for reader in self.readers[index])

    def in_place(self, index: int) -> Iterator[int]:
        """The next few layers that a port may compute in this one's buffer."""
        size = math.prod(self.forms[index].shape)
        for _ in range(4):
            readers = self.readers[index]
            if not readers or not all(self.ops[reader] in _IN_PLACE for reader in readers):
                return
            index = readers[-1]  # x * sigmoid(x) reads x twice
            if math.prod(self.forms[index].shape) != size:
                return
            yield index

    def is_residual(self, index: int) -> bool:
        return bool(
            self.graph and self.graph.skip_of(self.graph.producer[self.slots[index].name]) is not None
        )

    def same_step(self, first: int, second: int) -> bool:
        return first == second or max(first, second) in self.in_place(min(first, second))

    def reach(self, index: int) -> int:
        """The last layer whose dump could be the first to depend on this one."""
        last = max(self.readers[max(self.in_place(index), default=index)], default=index)
        return max(self.in_place(last), default=last)

    def roles(self) -> Iterator[tuple[str, str, str]]:
        """For each layer: its operator, what a port may fuse it with, and whether a block may end with it."""
        fusions = self.graph.fusions if self.graph else {}
        activated = {fusion.node.inputs[0] for fusion in fusions.values()}
        furthest, joined = 0, False
        for index, slot in enumerate(self.slots):
            readers, op = self.readers[index], self.ops[index]
            following = self.ops[readers[0]] if len(readers) == 1 else ""
            if op == INPUT:
                role = "input"
            elif op in COPIES or index in self.inner:
                role = "inner"
            elif self.is_output(index):
                role = "output"
            elif following == "BatchNormalization":
                role = "norm"
            elif following in ACTIVATIONS or slot.name in activated:
                role = "activation"
            else:
                role = "add" if following == "Add" else "layer"
            joined = joined or furthest > index
            if furthest > index or role != "layer":
                yield op, role, ""
            else:  # all paths go through it
                yield (
                    op,
                    role,
                    "join" if joined else "neck" if op in (*LINEAR, "BatchNormalization") else "cut",
                )
                joined = False
            furthest = max([furthest, *readers])
