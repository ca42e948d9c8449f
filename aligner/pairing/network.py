"""The layers that a dump could be, numbered in execution order, and how they hang together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from aligner.model.node import ACTIVATIONS, COPIES, INPUT, LINEAR, POINTWISE
from aligner.pairing.dump import Form
from aligner.pairing.outcome import Target
from aligner.pairing.pair import Slot

_TRANSPOSES = ("Transpose", "Heads", "MergeHeads")
_IN_PLACE = frozenset((*POINTWISE, *COPIES, "Softmax", "Where", "Mask", "ScaleScores", "Rope"))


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
        self.ops = [self._op(index) for index in range(len(slots))]

    def _op(self, index: int) -> str:
        """What makes this layer of the one before it."""
        if self.graph is None:
            return self.slots[index].op
        node = self.graph.producer[self.slots[index].name]
        if node.op == "MergeHeads" and node.inputs[0] not in self.index:  # the last part of a fused operator
            return "Rope" if self.graph.producer[node.inputs[0]].op == "Rope" else "Attention"
        if node.op == "Transpose":
            shapes = (self.forms[other].shape for other in (index, *self.sources[index]))
            sizes = {tuple(size for size in shape if size > 1) for shape in shapes}
            if len(sizes) == 1 and len(long := sizes.pop()) == len(set(long)):
                return "Reshape"  # it moves only axes of length 1
        return node.op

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

    def are_equal(self, first: int, second: int) -> bool:
        """Without a model, only their values show that two layers are one tensor, as around a dropout."""
        ours, theirs = (None if self.graph else self.value(self.slots[s].name) for s in (first, second))
        return ours is not None and theirs is not None and bool(ours.any()) and np.array_equal(ours, theirs)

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

    def as_it_lies(self, index: int) -> int:
        """For heads that lie token by token: the neighbouring layer that has them so. Else itself."""
        (*others, reader) = self.readers[index] or [index]
        steps = [(source, index) for source in self.sources[index][:1]] + [(reader, reader)] * (not others)
        batch, heads, tokens, size = self.forms[index].shape
        shapes = ((batch, tokens, heads, size), (batch, tokens, heads * size))
        return next(
            (s for s, by in steps if self.ops[by] in _TRANSPOSES and self.forms[s].shape in shapes), index
        )

    @cached_property
    def twins(self) -> dict[int, list[int]]:
        """The other layers of its size that are made in the same way from one tensor, as Q, K and V are."""
        alike = defaultdict(list)
        for index in range(len(self.slots)) if self.graph and self.graph.attends else ():
            alike[self._recipe(index)].append(index)
        return {
            i: [other for other in same if other != i] for same in alike.values() if same[1:] for i in same
        }

    def _recipe(self, index: int) -> Hashable:
        steps = [index]
        while len(sources := self.sources[steps[-1]]) == 1 and len(steps) < 4:
            if len(self.readers[sources[0]]) > 1:
                return sources[0], self.forms[index], *(self.ops[step] for step in steps)
            steps += sources
        return index

    def in_place(self, index: int, moves: bool = False) -> Iterator[int]:
        """The next few layers that a port may compute in this one's buffer; with `moves`, transposes too."""
        ops = _IN_PLACE.union(_TRANSPOSES) if moves else _IN_PLACE
        size = math.prod(self.forms[index].shape)
        for _ in range(4):
            readers = self.readers[index]
            if not readers or not all(self.ops[reader] in ops for reader in readers):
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

    def gets_a_bias(self, index: int) -> bool:
        readers = self.readers[index]
        ops = [self.ops[step] for step in (index, *readers)]
        return ops == ["MatMul", "Add"] and self.sources[readers[0]] == [index]

    def roles(self) -> Iterator[tuple[str, str, str]]:
        """For each layer: its operator, what a port may fuse it with, and whether a block may end with it."""
        fusions = self.graph.fusions if self.graph else {}
        activated = {fusion.node.inputs[0] for fusion in fusions.values() if fusion.node.op in ACTIVATIONS}
        furthest, joined, attended = 0, False, False
        for index, slot in enumerate(self.slots):
            readers, op = self.readers[index], self.ops[index]
            following = self.ops[readers[0]] if len(readers) == 1 else ""
            if op == INPUT:
                role = "input"
            elif op in COPIES or index in self.inner:
                role = "inner"
            elif self.is_output(index):
                role = "output"
            elif following == "BatchNormalization" or self.gets_a_bias(index):
                role = "norm"
            elif following in ACTIVATIONS or slot.name in activated:
                role = "activation"
            else:
                role = "add" if following == "Add" else "layer"
            joined, attended = joined or furthest > index, attended or op in ("Softmax", "Attention")
            if furthest > index or role != "layer":
                yield op + following * (role == "activation"), role, ""
            else:  # all paths go through it
                plain = "neck" if op in (*LINEAR, "BatchNormalization") else "cut"
                yield op, role, ("halfway" if attended else "join") if joined else plain
                joined = attended = False
            furthest = max([furthest, *readers])
