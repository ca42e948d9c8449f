"""TensorFlow Lite models, lowered to plain channel-first ONNX operators on real values."""

import math
from pathlib import Path

from aligner.model.graph import Graph
from aligner.model.tflite.file import read_model
from aligner.model.tflite.rules import graph_of
from aligner.model.twins import Stored


def read_graph(path: Path) -> Graph:
    return graph_of(read_model(path))


def stored_weights(path: Path) -> list[Stored]:
    slots = (slot for operator in read_model(path).operators for slot in operator.inputs if slot)
    return [Stored(s.dtype, math.prod(s.shape)) for s in slots if s.values is not None and len(s.shape) > 1]
