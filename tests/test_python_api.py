"""`compare` and `assert_aligned` from Python, and one model against another."""

import gc
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import aligner
from aligner import AlignError
from aligner.cli import main
from tests import tiny

DIGITS = Path(__file__).parents[1] / "dumps" / "digits"
MODEL = DIGITS / "ref" / "model.onnx"
INPUT = DIGITS / "ref" / "0" / "0000_input.npy"


def test_a_failed_assertion_is_the_diagnosis():
    with pytest.raises(AssertionError) as failure:
        aligner.assert_aligned(DIGITS / "ref", DIGITS / "out")
    assert str(failure.value).startswith("DIVERGED   3 faults")
    assert "proved  norm.eps" in str(failure.value)
    assert "\x1b" not in str(failure.value)


def test_an_incomplete_port_fails_the_assertion_too():
    x = np.arange(9.0)
    assert aligner.assert_aligned({"a": x, "b": -x}, {"a": x, "b": -x}).verdict == "aligned"
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        aligner.assert_aligned({"a": x, "b": -x}, {"a": x})


@pytest.mark.parametrize("side", [np.ones(3), 3, [np.ones(3)], {"a": "words"}, {"a": [[1], [1, 2]]}])
def test_a_side_that_is_no_dump_gets_one_message(side):
    with pytest.raises(AlignError):
        aligner.compare({"a": np.ones(3)}, side)


def converted(path, edit):
    model = onnx.load(MODEL)
    edit(model.graph)
    onnx.save(model, path)
    return path


def channel_last_input(graph):
    graph.node.insert(0, onnx.helper.make_node("Transpose", ["pixels"], ["input"], perm=[0, 3, 1, 2]))
    graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("pixels", 1, [1, 32, 32, 1]))


def wrong_epsilon(graph):
    node = next(node for node in graph.node if node.name == "layer1.0.bn3")
    node.attribute[0].f = 1e-3


def test_a_faulty_conversion_is_named(tmp_path, capsys):
    other = converted(tmp_path / "other.onnx", wrong_epsilon)
    assert main(["compare", str(MODEL), str(other), "--input", str(INPUT)]) == 1
    assert "proved  norm.eps" in capsys.readouterr().out
    (finding,) = aligner.compare(DIGITS / "ref", other).findings  # on the input that the reference holds
    assert (finding.layer, finding.params["port"]) == ("layer1.0.bn3", pytest.approx(1e-3))


def test_an_optimised_model_passes_either_way_round(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(onnx.load(MODEL).SerializeToString(), options)
    aligner.assert_aligned(MODEL, tmp_path / "folded.onnx", inputs=INPUT)
    aligner.assert_aligned(tmp_path / "folded.onnx", MODEL, inputs=INPUT)


def test_the_input_may_be_in_either_models_layout(tmp_path):
    other = converted(tmp_path / "other.onnx", channel_last_input)
    for sides in ((MODEL, other), (other, MODEL)):
        aligner.assert_aligned(*sides, inputs=INPUT)


def test_a_model_as_the_reference_for_dumps_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert len(aligner.compare(MODEL, DIGITS / "out", inputs=INPUT).findings) == 3
    gc.collect()
    assert not list(tmp_path.glob("align-*"))


def test_inputs_are_asked_for_and_never_ignored():
    with pytest.raises(AlignError, match="Add --input"):
        aligner.compare(MODEL, MODEL)
    with pytest.raises(AlignError, match="both of these are dumps"):
        aligner.compare(DIGITS / "ref", DIGITS / "out", inputs="random")


def onnx_twin(tflite, path, pads=None):
    """The ResNet-8 as a converter's source would have it: channel-first, with activations apart."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    model = schema.ModelT.InitFromPackedBuf(tflite.read_bytes(), 0)
    graph, nodes, weights, code = model.subgraphs[0], [], [], schema.BuiltinOperator
    for number, operator in enumerate(graph.operators):
        kind, options = (
            model.operatorCodes[operator.opcodeIndex].deprecatedBuiltinCode,
            operator.builtinOptions,
        )
        inputs, output, attributes = [f"t{index}" for index in operator.inputs], f"t{operator.outputs[0]}", {}
        if kind in (code.CONV_2D, code.FULLY_CONNECTED):
            for index in operator.inputs[1:]:
                tensor = graph.tensors[index]
                values = model.buffers[tensor.buffer].data.view(np.float32).reshape(tensor.shape)
                values = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
                weights.append(onnx.numpy_helper.from_array(values, f"t{index}"))
            attributes = {"transB": 1}
        if kind == code.CONV_2D:
            padding = {"pads": pads[number]} if number in (pads or {}) else {"auto_pad": "SAME_UPPER"}
            attributes = {"strides": [options.strideH] * 2, **padding}
        op = {code.CONV_2D: "Conv", code.ADD: "Add", code.AVERAGE_POOL_2D: "GlobalAveragePool"}.get(kind)
        op = op or {code.RESHAPE: "Flatten", code.FULLY_CONNECTED: "Gemm", code.SOFTMAX: "Softmax"}[kind]
        fused = getattr(options, "fusedActivationFunction", 0)
        made = f"{op}_before_{output}" if fused else output
        nodes.append(onnx.helper.make_node(op, inputs[: 1 if op == "Flatten" else 3], [made], **attributes))
        nodes += [onnx.helper.make_node("Relu", [made], [output])] * bool(fused)
    ends = ((f"t{graph.inputs[0]}", [1, 3, 32, 32]), (output, [1, 10]))
    image, scores = (onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in ends)
    twin = onnx.helper.make_graph(nodes, "twin", [image], [scores], weights)
    onnx.save(
        onnx.helper.make_model(twin, ir_version=8, opset_imports=[onnx.OperatorSetIdProto(version=17)]), path
    )
    return path


PICTURE = np.random.default_rng(0).uniform(0, 255, (1, 3, 32, 32)).astype(np.float32)


@pytest.mark.parametrize("flipped", [False, True])
def test_onnx_against_tflite(shared, tmp_path, flipped):
    tflite = shared / "models" / "resnet8_float.tflite"
    right, wrong = (
        onnx_twin(tflite, tmp_path / "a.onnx"),
        onnx_twin(tflite, tmp_path / "b.onnx", {4: [1] * 4}),
    )
    order = -1 if flipped else 1
    aligner.assert_aligned(*(right, tflite)[::order], inputs=PICTURE)
    report = aligner.compare(*(wrong, tflite)[::order], inputs=PICTURE)
    assert [(finding.cause, finding.confidence) for finding in report.findings] == [
        ("padding.side", "proved")
    ]


def test_a_converters_own_tensors_are_not_taken_for_wrong_layers(tmp_path):
    """It spells a sum as the difference from a negated tensor, and keeps the sizes in another order."""
    make = onnx.helper.make_node
    start = [make("Tanh", ["x"], ["a"]), make("Sigmoid", ["x"], ["b"])]
    plain = [make("Mul", ["a", "b"], ["c"]), make("Add", ["c", "x"], ["y"]), make("Shape", ["a"], ["size"])]
    other = [
        make("Neg", ["a"], ["minus"]),
        make("Mul", ["minus", "b"], ["less"]),
        make("Sub", ["x", "less"], ["y"]),
    ]
    other += [make("Transpose", ["a"], ["turned"]), make("Shape", ["turned"], ["size"])]
    for name, nodes in {"plain": plain, "other": other}.items():
        tiny.save(tmp_path / f"{name}.onnx", start + nodes, {"x": (4, 50)}, ["y"])
    aligner.assert_aligned(tmp_path / "plain.onnx", tmp_path / "other.onnx", inputs="random")


def test_a_float16_model_with_float32_ends_can_be_the_port(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(MODEL), keep_io_types=True), tmp_path / "half.onnx")
    assert "float16" in aligner.assert_aligned(MODEL, tmp_path / "half.onnx", inputs=INPUT).precision


def test_a_recorded_port_needs_no_model_of_its_own(tmp_path):
    aligner.record(MODEL, INPUT, tmp_path)
    (tmp_path / "model.onnx").unlink()
    aligner.assert_aligned(MODEL, tmp_path, inputs=INPUT)
