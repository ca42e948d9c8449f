"""A 16-bit fixed-point port of a few dense layers, whose scales nobody declares."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import aligner

RNG = np.random.default_rng(0)
LAYERS = [(RNG.normal(0, 0.16, (96, 96)).astype("f4"), RNG.normal(0, 0.5, 96).astype("f4")) for _ in range(5)]
X = RNG.normal(size=(4, 96)).astype("f4")


def by_range(values):
    return 2.0 ** (np.ceil(np.log2(np.abs(values).max())) - 15)


SCALES = {
    "by range": by_range,
    "with room to spare": lambda values: 2 * by_range(values),
    "Q8.8": lambda values: 2.0**-8,
    "no power of two": lambda values: 1.1 * np.abs(values).max() / 32767,
}


@pytest.fixture(scope="module")
def ref(tmp_path_factory):
    folder, nodes, constants, name = tmp_path_factory.mktemp("dense"), [], [], "x"
    for n, layer in enumerate(LAYERS):
        constants += map(numpy_helper.from_array, layer, (f"w{n}", f"b{n}"))
        nodes.append(helper.make_node("Gemm", [name, f"w{n}", f"b{n}"], [f"dense{n}"]))
        nodes.append(helper.make_node("Relu", [f"dense{n}"], [name := f"act{n}"]))
    ends = ([helper.make_tensor_value_info(end, TensorProto.FLOAT, X.shape)] for end in ("x", name))
    graph = helper.make_graph(nodes, "dense", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    aligner.record(folder / "model.onnx", X, folder / "ref")
    return folder / "ref"


def port(scale_for, doubled_biases=(), shifted=None):
    right, step = X, scale_for(X)
    dumps = {"x": np.rint(X / step).astype(np.int16)}
    real = dumps["x"] * step
    for n, (weights, bias) in enumerate(LAYERS):
        right = np.maximum(right @ weights + bias, 0)
        step = scale_for(right)
        sums = np.maximum(real @ weights + bias * (1 + (n in doubled_biases)), 0) / (1 + (n == shifted))
        dumps[f"act{n}"] = np.rint(sums / step).clip(max=32767).astype(np.int16)
        real = dumps[f"act{n}"] * step
    return dumps


def found(ref, dumps):
    return {finding.layer: finding.cause for finding in aligner.compare(ref, dumps).findings}


@pytest.mark.parametrize("scales", SCALES)
def test_a_correct_port_is_aligned(ref, scales):
    assert aligner.compare(ref, port(SCALES[scales])).verdict == "aligned"


@pytest.mark.parametrize(("scales", "layers"), [*product(SCALES, ([0], [2])), ("by range", range(5))])
def test_a_doubled_bias_is_not_taken_for_half_the_scale_before_it(ref, scales, layers):
    assert found(ref, port(SCALES[scales], layers)) == {f"act{n}": "bias.doubled" for n in layers}


@pytest.mark.parametrize("scales", ["by range", "Q8.8"])
def test_a_wrong_shift_shows_in_the_next_layer_and_is_blamed_on_its_own(ref, scales):
    assert found(ref, port(SCALES[scales], shifted=1)) == {"act1": "quant.shift"}
