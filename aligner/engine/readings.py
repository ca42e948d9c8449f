"""Convention or fault? When a dump fits better another way, the layer that consumed it decides."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from aligner.engine.replay import Replay
from aligner.judge.levelling import levelling
from aligner.judge.metrics import measure, rms
from aligner.judge.precision import precision_of
from aligner.model.node import ACTIVATIONS, COPIES, INPUT, POINTWISE
from aligner.model.operators import ReplayError
from aligner.pairing.outcome import inferred
from aligner.pairing.pair import BY_TOKEN, Axes, Pair
from aligner.result import Mistake, Note
from aligner.trace.tensor import Tensor, itemsize

_SAME_SIZE = {"float16": "bfloat16", "bfloat16": "float16", "int32": "float32", "uint32": "float32"}
_SAME_SIZE |= {"int16": "float16", "uint16": "float16", "int8": "uint8", "uint8": "int8"}


Habits = Container[Axes | str]
"""The axis orders and types in which the port has harmlessly dumped other tensors."""


def reread(replay: Replay, pair: Pair, consumer_fails: bool, habits: Habits, noise: float) -> Pair | None:
    """Another way to take the dump, if the next layer saw it that way.

    An error up to `noise` is usual in this port, as where its weights have 16 bits.
    """
    errors = _errors(replay, pair, noise)
    as_it_lies = errors.pop(pair)
    for other in sorted(errors, key=errors.__getitem__):
        if _Rival(replay, pair, other, errors[other], as_it_lies, consumer_fails, habits, noise).wins():
            return other
    return None


@dataclass(frozen=True)
class _Rival:
    """The `other` reading of a dump. If the layer is faulty too, the right one is little or no closer."""

    replay: Replay
    pair: Pair
    other: Pair
    error: float
    as_it_lies: float
    consumer_fails: bool
    habits: Habits
    noise: float

    def wins(self) -> bool:
        pair, other = self.pair, self.other
        if other.name != pair.name:
            return self._as_another_tensor()
        if other.axes == BY_TOKEN != pair.axes and not self.replay.graph.attends and not self.exact:
            return False
        retyped = (other.dtype, other.swapped) != (pair.dtype, pair.swapped)
        return self._in_another_type() if retyped else self._in_another_order()

    @cached_property
    def exact(self) -> bool:
        return _small(self.other, self.error)

    @property
    def closer(self) -> bool:
        return self.error < 0.5 * self.as_it_lies

    def _as_another_tensor(self) -> bool:
        position = self.replay.graph.position
        later = position[self.other.name] > position[self.pair.name]
        closer = self.closer or (later and self.error < 0.999 * self.as_it_lies)
        free = self.exact or self.other.name not in self.replay.placed
        return closer and free and self._settled(self._agrees(leaning=True), benefit=False)

    def _in_another_type(self) -> bool:
        if not self.closer:
            return False
        if itemsize(self.pair.dtype) > 1 and (self.exact or self.error < 0.1 * min(self.as_it_lies, 1)):
            return True  # no port computes the right bits by mistake
        usual = itemsize(self.pair.dtype) > 1 or self.other.dtype in self.habits
        if not self.exact and (self.pair.tensor.dtype or not usual):
            return False
        return self._settled(self._agrees(leaning=True), benefit=not self.consumer_fails)

    def _in_another_order(self) -> bool:
        axes, habitual = self.other.axes, self.other.axes in self.habits
        heads = axes == BY_TOKEN and self.replay.graph.attends
        bearable = self.error < min(max(3, 1.5 * self.as_it_lies), 30 * self.as_it_lies)
        if not (self.closer or (heads and habitual) or (self.consumer_fails and bearable)):
            return False
        if self.exact and self.pair.slot.unflattened and not axes:
            return True  # a port may put its map into the model's order as it flattens it
        agrees = self._agrees(leaning=self.closer)
        if heads and habitual and agrees is None and self.error < self.as_it_lies:
            return True
        return self._settled(agrees, benefit=habitual or heads)

    def _agrees(self, leaning: bool) -> bool | None:
        after = self.replay.moved(self.pair, self.other)
        return _consumer_agrees(self.replay, after, self.pair.name, leaning, self.noise)

    def _settled(self, agrees: bool | None, benefit: bool) -> bool:
        """Where the consumer cannot tell, an exact reading may get the `benefit` of the doubt."""
        if agrees is not None:
            return agrees
        return self.exact and (benefit or _harmless_alone(self.replay, self.pair, self.other))


def remark(old: Pair, new: Pair) -> Note | Mistake | None:
    """What the user should hear of a dump that had to be read another way."""
    layer = old.tensor.name
    if new.name != old.name and inferred(old.matched):
        return None  # nobody had said which it is
    if new.name != old.name:
        message = (
            f"{layer} is named for {old.name}, but holds {new.name} ({new.slot.op}). The next layer agrees."
        )
        return Note(message, "dump.moved", layer)
    if (new.dtype, new.swapped) == (old.dtype, old.swapped):
        return Note(
            f"{layer} lies as {new.describe()}. The next layer reads it that way.", "dump.layout", layer
        )
    if new.swapped:
        message, fix = "The port is right, but this dump is big-endian.", "Swap the bytes when dumping."
        params = {"port": "big-endian", "reference": "little-endian"}
        return Mistake(cause="dump.byte_order", confidence="proved", message=message, fix=fix, params=params)
    if old.tensor.dtype:
        message = f"The port is right, but this dump holds {new.dtype} and is declared {old.dtype}."
        params = {"port": old.dtype, "reference": new.dtype}
        return Mistake(
            cause="dump.dtype",
            confidence="proved",
            message=message,
            fix="Correct the tap's type.",
            params=params,
        )
    return None


def _same_bytes(pair: Pair, garbled: bool) -> Iterator[Pair]:
    """Other axis orders; and if the values are nothing like the model's, other types and byte orders."""
    typed = [pair]
    if garbled:
        typed += [replace(pair, dtype=_SAME_SIZE[pair.dtype])] if pair.dtype in _SAME_SIZE else []
        typed += [replace(pair, swapped=True)] if itemsize(pair.dtype) > 1 and not _tiny(pair) else []
        half = replace(pair.tensor, nbytes=pair.tensor.nbytes // 2)
        halves = ("float16", "bfloat16") if pair.tensor.dtype == "float32" else ()
        typed += [replace(pair, tensor=half, dtype=dtype) for dtype in halves]
    for other in typed:
        yield from (
            replace(other, axes=axes) for axes in pair.orders() if other is not pair or axes != pair.axes
        )


def _tiny(pair: Pair) -> bool:
    """Whether it holds fixed-point numbers of one byte each, whose swapping is only another scale."""
    if not pair.fixed_point:
        return False
    stored = pair.tensor.values(pair.dtype)
    return bool(stored.min(initial=0) >= -128 and stored.max(initial=0) < 128)


def _errors(replay: Replay, pair: Pair, noise: float) -> dict[Pair, float]:
    """The local error of the dump as it lies, and of each other reading."""
    try:
        segment = replay.segment(pair.name)
        expected = segment.output
    except ReplayError:
        return {pair: math.inf}
    if expected.shape != pair.shape or not pair.fits:
        return {pair: math.inf}
    if level := levelling(replay.graph, pair.name, expected):
        return {
            other: measure(level(other.values()), level(expected)).rel_l2
            for other in (pair, *_same_bytes(pair, False))
        }
    port, signal = replay.read(pair), rms(expected)
    size = signal or 1.0
    errors = {pair: measure(port, expected).rms}
    if _small(pair, errors[pair] / size):
        return {pair: 0.0}
    garbled = errors[pair] > 0.3 * size and signal > 0  # many floats read as zeros in another type
    errors |= {other: measure(other.values(), expected).rms for other in _same_bytes(pair, garbled)}
    # Run on from the expected value, not from the dump.
    onward = replay.moved(
        pair, replace(pair, tensor=Tensor.of("", expected), dtype=expected.dtype.name, axes=(), swapped=False)
    )
    for name in _later(replay, pair.name):
        try:
            values = onward.moved(onward.placed.get(name, pair), None).segment(name).output
        except ReplayError:
            break
        errors[_at(replay, pair, name)] = measure(port.reshape(values.shape), values).rms
        onward = onward.moved(onward.placed.get(name, pair), None)
    last = segment.nodes[-1]
    if last.op in (*ACTIVATIONS, "Softmax") and last.inputs[0] in replay.reference.slots:
        errors[_at(replay, pair, last.inputs[0])] = measure(port, segment.values[last.inputs[0]]).rms
    return {other: max(error / size - noise, error / size / 1e4) for other, error in errors.items()}


def _later(replay: Replay, name: str) -> Iterator[str]:
    """The tensors that a port may make of this one in place, before its tap."""
    graph, shape = replay.graph, replay.shape(name)
    fused = {
        fusion.node.inputs[0]: output
        for output, fusion in graph.fusions.items()
        if fusion.node.op in ACTIVATIONS
    }
    for _ in range(4):
        readers = graph.consumers[name]
        if name in fused and all(
            node.output in (fused[name], *graph.fusions[fused[name]].inner) for node in readers
        ):
            name = fused[name]
        elif len(readers) == 1 and readers[0].op in (*POINTWISE, *COPIES, "Softmax"):
            name = readers[0].output
        else:
            return
        if name not in replay.reference.slots or replay.reference.slots[name].shape != shape:
            return
        yield name


def _at(replay: Replay, pair: Pair, name: str) -> Pair:
    return replace(pair, slot=replay.reference.slots[name], matched="content")


def _small(pair: Pair, error: float) -> bool:
    """Near enough to rounding for telling readings apart; the verdict comes later."""
    if error < 1e-5 or error > 0.3:
        return error < 1e-5
    values = pair.flat(0, 1 << 16)
    step = pair.grid.step * (3 if pair.fixed_point else 0.5) if pair.grid else pair.tensor.printed[0]
    return error < 1e-5 + 3 * (precision_of(values, pair.dtype).unit + pair.tensor.printed[1]) + step / (
        rms(values) or 1
    )


def _consumer_agrees(before: Replay, after: Replay, name: str, leaning: bool, noise: float) -> bool | None:
    """Whether the next layer fits the new reading; None if there is none, or it cannot tell.

    With `leaning`, a layer that is wrong either way may still side with the reading that is far closer.
    """
    for following in before.graph.next_known(before.placed, name)[:2]:
        consumer = before.placed[following]
        old = _errors(before, consumer, noise)
        new = min(
            (_errors(world, consumer, noise) for world in _with_siblings(before, after, name, following)),
            key=lambda errors: min(errors.values()),
        )
        old_best, new_best = (min(errors, key=errors.__getitem__) for errors in (old, new))
        if _small(new_best, new[new_best]):
            if new_best is not consumer and _small(consumer, old[consumer]):
                # A pointwise layer passes the question on.
                return _consumer_agrees(before, after.moved(consumer, new_best), following, leaning, noise)
            return True
        if _small(old_best, old[old_best]) or 2 * old[old_best] < min(new[new_best], 0.6):
            return False
        if new[new_best] < (0.5 if leaning else 0.1) * min(old[old_best], 1):
            return True
    return None


def _with_siblings(before: Replay, after: Replay, name: str, consumer: str) -> Iterator[Replay]:
    """The new reading; then with the consumer's later inputs in the same order, as Q and K both are."""
    yield after
    old, new = before.placed.get(name), after.placed.get(name)
    if not old or not new or old.axes == new.axes:
        return
    fed = {feed for node in after.graph.between(after.placed, consumer) for feed in node.inputs}
    later = [
        after.placed[n]
        for n in fed
        if n in after.placed and after.graph.position[n] > after.graph.position[name]
    ]
    alike = [pair for pair in later if pair.axes == old.axes and new.axes in pair.orders()]
    for pair in alike:
        after = after.moved(pair, replace(pair, axes=new.axes))
    yield from [after] if alike else ()


def _harmless_alone(replay: Replay, pair: Pair, other: Pair) -> bool:
    """With no consumer to ask, a dump gets the benefit of the doubt, unless it is the model's output."""
    graph = replay.graph
    if graph.position[other.name] > graph.position[pair.name] or pair.slot.op == INPUT:
        return True
    if graph.next_known(replay.placed, pair.name):
        return False
    final = any(pair.name in graph.originals(output) for output in graph.outputs)
    return not final or (other.name == pair.name and not other.axes)
