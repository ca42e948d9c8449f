"""Lowering a whole model, one operator at a time."""

from collections.abc import Container
from dataclasses import replace

from aligner.model.graph import Graph, Input, outside
from aligner.model.lowering import lower
from aligner.model.node import INPUT, OPAQUE, Node
from aligner.model.tflite import layers, moves, recurrent
from aligner.model.tflite.builder import Builder, UnsupportedError, planar
from aligner.model.tflite.file import Model, Operator, Slot
from aligner.trace.tensor import Array

_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_RULES = layers.RULES | moves.RULES | {_LSTM: recurrent.lstm}


def graph_of(model: Model) -> Graph:
    nodes = [Node(slot.name, INPUT, (outside(slot.name),), (slot.name,)) for slot in model.inputs]
    grids = {slot.name: slot.grid for slot in model.inputs}
    constants: dict[str, Array] = {}
    unpacked: dict[Slot | None, Slot] = {}
    for operator in (operator for operator in model.operators if operator.outputs):
        if (weights := _unpacked(operator)) is not None:
            unpacked[operator.outputs[0]] = replace(operator.outputs[0], values=weights)
            constants[operator.name] = weights  # a port that dumps each operator's output has these too
            continue
        builder = _lowered(replace(operator, inputs=[unpacked.get(s, s) for s in operator.inputs]), grids)
        nodes += builder.nodes
        grids |= builder.grids
        constants |= builder.constants
    inputs = [Input(slot.name, slot.dtype, planar(slot.shape)) for slot in model.inputs]
    outputs = [slot.name for slot in model.outputs]
    return lower(Graph(nodes, constants, inputs, outputs, grids={n: g for n, g in grids.items() if g}))


def _unpacked(operator: Operator) -> Array | None:
    """The result of an operator that only unpacks weights."""
    source = operator.inputs[0] if operator.inputs else None
    if operator.kind != "DEQUANTIZE" or not source or source.values is None:
        return None
    return (source.grid.real(source.values) if source.grid else source.values).astype("float32")


def _lowered(operator: Operator, computed: Container[str]) -> Builder:
    """Whatever a rule cannot make sense of, missing options and misshapen tensors too, stays opaque."""
    builder = Builder(operator)
    try:
        inputs = operator.inputs[: 18 if operator.kind == _LSTM else None]  # its states come next
        if not all(s.name in computed or s.values is not None for s in inputs if s):
            raise UnsupportedError  # it keeps state, or its weights are in a form that is not read
        _RULES[operator.kind](builder)
        builder.finish()
    except (UnsupportedError, LookupError, ValueError, AttributeError, ZeroDivisionError):
        builder = Builder(operator)
        builder.add(operator.kind, *(slot.name for slot in operator.inputs if slot and slot.name in computed))
        builder.nodes[0] = replace(builder.nodes[0], domain=OPAQUE)
        builder.name_outputs()
    return builder
