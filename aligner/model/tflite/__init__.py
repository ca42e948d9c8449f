"""TensorFlow Lite models, lowered to plain channel-first ONNX operators on real values."""

from pathlib import Path

from aligner.model.graph import Graph
from aligner.model.tflite.file import read_model
from aligner.model.tflite.rules import graph_of


def read_graph(path: Path) -> Graph:
    return graph_of(read_model(path))


def has_byte_weights(path: Path) -> bool:
    slots = (slot for operator in read_model(path).operators for slot in operator.inputs if slot)
    return any(s.values is not None and len(s.shape) > 1 and s.dtype in ("int8", "uint8") for s in slots)
