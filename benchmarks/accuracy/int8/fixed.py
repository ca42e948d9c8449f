"""Cases for q7 and q15 ports of FLOAT models, as with CMSIS-NN's legacy kernels and NNoM.

Every scale is a power of two that the porter chose from a calibration run, and no quantised model exists.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx

from .. import floor
from ..case import Case, seeded
from ..cnn import pictures
from ..mistakes.kind import Kind
from ..models.onnx_runtime import evaluator
from ..port import dumps
from ..port.style import pick
from . import faults, zoo
from .mistakes import KINDS as INTEGER_KINDS
from .mistakes.kind import weighted
from .port import Port, Style
from .rounding import half_up
from .table import Format, Network

KEEPING = ("MaxPool", "AveragePool", "Reshape", "LeakyRelu")


def range_too_small(layer, rng, port):
    """The output has two or three fraction bits too many, so it saturates. Its readers are told."""
    finer = 2 ** pick(rng, [2, 3])
    layer.format = replace(layer.format, scale=layer.format.scale / finer)
    for other in port.layers[1:]:
        if weighted(other) and layer.out in other.inputs:
            other.bias = other.bias * finer  # it is counted in the sum's own steps
        other.formats = tuple(port.by_name[name].format for name in other.inputs)


_SHARED = (
    *("quant.shift_off", "quant.accumulator16", "quant.wrapping", "quant.add_scales", "bias.shift_off"),
    *("weights.axis_order", "weights.dense_transposed", "weights.kernel_flipped", "weights.file_offset"),
    *("bias.missing", "bias.twice", "padding.one_side", "padding.edge", "window.stride", "window.tap_twice"),
    *("window.max_for_average", "residual.missing", "activation.missing", "activation.extra"),
    *("layout.flatten_order", "memory.output_remainder", "memory.input_remainder", "input.channel_order"),
)
KINDS = {name: INTEGER_KINDS[name] for name in _SHARED} | {
    "quant.range_too_small": Kind("quant.range_too_small", range_too_small, weighted)
}
NEED_SCALES = ("quant.shift_off",)
"""Where no scale is declared, a wrong shift is only another scale, until the next layer misreads it."""


def plan(quick):
    for names in [zoo.SMALL] if quick else [zoo.SMALL, zoo.PRETRAINED]:
        pool = [f"{name}.float" for name in names]
        yield "fixed.healthy", pool, 24 if names is zoo.SMALL else 8
        yield from ((f"fixed.{name}", pool, 2 if names is zoo.SMALL else 1) for name in KINDS)


def build(id, numbered=False):
    rng = seeded(id)
    return faults.first_that_applies(lambda: _case(id, rng, numbered))


@lru_cache(maxsize=4)
def float_run(model):
    """A function from an input to every layer's float values."""
    names = [layer.out for layer in zoo.network(model).layers[1:]]
    run = evaluator(onnx.load_from_string(zoo.serialized(model)), names)
    return lambda x: run(x) | {"input": x}


def power_of_two(peak, bits):
    """The finest scale at which `peak` still fits."""
    return 2.0 ** (np.ceil(np.log2(np.maximum(peak, 2.0**-20))) - (bits - 1))


@lru_cache(maxsize=4)
def network(model, bits, rounded=True):
    """The fixed-point table. Unless `rounded`, the weights keep their fractions, as the float model's do."""
    runs = [float_run(model)(zoo.sample(model, seed)[1]) for seed in range(8)]
    top = 2 ** (bits - 1)

    def integers(values, scale):
        return np.rint(values / scale).clip(-top, top - 1) if rounded else values / scale

    layers = {}
    for layer in zoo.network(model).layers:
        scale = float(power_of_two(max(np.abs(run[layer.out]).max() for run in runs), bits))
        layer = replace(layer, format=Format(scale, 0, f"int{bits}"))
        if layer.op in KEEPING:
            layer.format = layers[layer.inputs[0]].format
        elif weighted(layer):
            scale, bias_scale = (power_of_two(np.abs(v).max(), bits) for v in (layer.weights, layer.bias))
            sum_scale = scale * layers[layer.inputs[0]].format.scale
            bias_scale = max(bias_scale, sum_scale)  # the bias is only ever shifted left
            layer.weights = integers(np.float64(layer.weights), scale)
            layer.weight_scale = np.full(len(layer.bias), scale)
            layer.bias = integers(np.float64(layer.bias), bias_scale) * (bias_scale / sum_scale)
        layers[layer.out] = layer
    return Network(list(layers.values()))


def _case(id, rng, numbered):
    name, model, _ = id.split("/")
    kind = KINDS.get(name.removeprefix("fixed."))
    bits = pick(rng, [8, 8, 16])
    declared = bool(rng.random() < 0.5) or (kind is not None and kind.name in NEED_SCALES)
    style = Style.random(
        rng, rule="half_up", **({"container": "dict", "naming": "names"} if declared else {})
    )
    port = Port(network(model, bits), style, rule=half_up)
    made = kind and faults.inject(kind, port, rng)
    _, x = zoo.sample(model, pictures(id)[0])
    first = port.layers[0].format
    values, label = (
        port.run(np.rint(x / first.scale).clip(*first.limits).astype(np.int64)),
        port.labels(numbered),
    )

    def real(name, integers, owner=port):
        return integers * owner.by_name[name].format.scale

    def share(name):
        """The floor is ten times the noise that quantising adds to this dump."""
        healthy = Port(port.network, style, rule=half_up)
        exact = Port(network(model, bits, rounded=False), style, rule=np.multiply, divide=np.divide)
        sources = {n: v * (real(n, 1) / real(n, 1, healthy)) if n in label else v for n, v in values.items()}
        right, unrounded = (real(name, other.recompute(name, sources), healthy) for other in (healthy, exact))
        least = real(name, np.full(right.shape, 0.29), healthy)  # what rounding the output alone costs
        noise = max(unrounded - right, least, key=np.linalg.norm)
        return floor.over_rounding(real(name, values[name]), right, right, right + noise) / floor.MARGIN

    def pairs():
        expected = float_run(model)(x)
        return [(label[name], expected[name], real(name, values[name])) for name in port.dumped]

    sample = {label[name]: port.stored(name, values) for name in port.dumped}
    scales = {label[name]: real(name, 1) for name in port.dumped}
    return Case(
        id,
        faults.group(kind),
        f"q{bits - 1} {style}",
        {
            "density": style.density,
            "precision": f"q{bits - 1}, scales {'declared' if declared else 'unknown'}",
        },
        lambda: zoo.serialized(model),
        [{"input": x}],
        list(label.values()),
        lambda folder: (
            _declaring(sample, scales, folder) if declared else dumps.write([sample], folder, style.container)
        ),
        pairs,
        [faults.truth(kind, made, port, label, share)] if kind else [],
    )


def _declaring(sample, scales, folder):
    """A dump whose tensors carry their scales, as the probe's can."""
    from aligner.trace.dump_writer import DumpWriter
    from aligner.trace.tensor import Quant, Tensor

    with DumpWriter(folder, "benchmarks.accuracy") as writer:
        for label, x in sample.items():
            writer.add(Tensor.of(label, x, quant=Quant((scales[label],), (0,))))
        writer.end_sample()
    return folder
