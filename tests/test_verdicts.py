"""What passes, what does not, and what is never passed over."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import aligner
from aligner import AlignError
from aligner.trace.tensor import Quant, Tensor, Trace
from tests import tiny
from tests.tiny import named, port


@pytest.mark.parametrize("taps", [None, tiny.BLOCKS, ("logits",)])
@pytest.mark.parametrize("store", [None, np.float16, ml_dtypes.bfloat16])
def test_a_correct_port_passes_and_its_precision_is_stated(tiny_ref, store, taps):
    report = aligner.compare(tiny_ref, port(store=store, taps=taps))
    assert (report.verdict, report.precision) == ("aligned", np.dtype(store or "float32").name)
    assert 0 < report.floor < (0.3 if store else 1e-4)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("order", [np.asarray, tiny.channel_last])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_headerless_files_take_type_and_order_from_the_reference(tiny_ref, tmp_path, dtype, order, replay):
    out = tiny.write_raw(tmp_path / "out", port(store=dtype), lambda values: order(values).astype(dtype))
    report = aligner.compare(tiny_ref, out, replay=replay)
    assert report.verdict == "aligned"
    assert report.layers[1].read.startswith(np.dtype(dtype).name)
    assert ("channel-last" in report.layers[1].read) == (order is tiny.channel_last)


def test_sixteen_bit_weights_are_recognised_as_the_ports_practice(tiny_ref):
    halved = dict.fromkeys(tiny.CONVS, lambda w: w.astype(np.float16).astype(np.float32))
    report = aligner.compare(tiny_ref, port(weights=halved))
    assert (report.verdict, report.precision) == ("aligned", "float32 with float16 weights")


def test_one_sixteen_bit_layer_in_a_float32_port_is_a_finding(tiny_ref):
    report = aligner.compare(tiny_ref, port(after={"a": lambda y: y.astype(np.float16)}))
    assert named(report) == [("a", "precision.stray", "proved")]


def test_a_layer_that_only_moves_values_gets_no_allowance_in_sixteen_bits(tiny_ref):
    nudge = {"pool": lambda y: y + 0.05 * (np.arange(y.size).reshape(y.shape) == 7)}
    report = aligner.compare(tiny_ref, port(after=nudge, store=ml_dtypes.bfloat16))
    assert [finding.layer for finding in report.findings] == ["pool"]


def test_a_sequential_mean_over_a_large_flat_map_passes(tmp_path):
    x = np.full((1, 2, 200, 200), 0.1, np.float32)
    model = tiny.save(
        tmp_path / "m.onnx", [helper.make_node("GlobalAveragePool", ["x"], ["y"])], {"x": x.shape}, ["y"]
    )
    aligner.record(model, x, tmp_path / "ref")
    mean = x.reshape(2, -1).cumsum(axis=1)[:, -1] / 40_000
    assert abs(mean[0] / 0.1 - 1) > 1e-4
    assert aligner.compare(tmp_path / "ref", {"y": mean}).verdict == "aligned"
    assert aligner.compare(tmp_path / "ref", {"y": mean * 1.01}).verdict == "diverged"


def test_the_layer_that_first_makes_nan_is_the_only_fault(tiny_ref):
    spoil = {"a": lambda y: np.where(np.arange(y.size).reshape(y.shape) == 5, np.nan, y)}
    report = aligner.compare(tiny_ref, port(after=spoil))
    assert named(report) == [("a", "precision.nan", "likely")]
    assert {layer.status for layer in report.layers[3:]} == {"inherited"}


def test_a_dump_in_another_order_is_harmless_if_the_next_layer_saw_the_right_values(tiny_ref, tmp_path):
    dumps = port()
    report = aligner.compare(
        tiny_ref, tiny.write_raw(tmp_path / "out", dumps | {"a": tiny.channel_last(dumps["a"])})
    )
    assert report.verdict == "aligned"
    assert [(note.cause, note.layer) for note in report.notes] == [("dump.layout", "a")]


def test_the_same_dump_is_a_fault_of_its_producer_if_the_next_layer_saw_it_as_it_lies(tiny_ref, tmp_path):
    dumps = port(after={"a": lambda y: tiny.channel_last(y).reshape(y.shape)})
    assert named(aligner.compare(tiny_ref, tiny.write_raw(tmp_path / "out", dumps))) == [
        ("a", "layout.channels", "proved")
    ]


def test_a_dump_named_for_the_convolution_may_hold_its_fused_activation(tiny_ref):
    dumps = {
        {"a": "a.conv", "down": "down.conv"}.get(name, name): values
        for name, values in port(eps={"a": 1e-3}).items()
    }
    report = aligner.compare(tiny_ref, dumps)
    assert named(report) == [("a.conv", "norm.eps", "proved")]
    assert [layer.ref for layer in report.layers if layer.matched == "content"] == ["a", "down"]


def test_a_port_without_the_output_is_never_aligned(tiny_ref):
    report = aligner.compare(tiny_ref, port(taps=("input", "stem", "a")))
    assert report.verdict == "incomplete"
    assert "Its last tap is a." in report.gaps[0]


def test_a_layer_filter_narrows_the_promise(tiny_ref):
    dumps = port(eps={"down": 1e-3})
    assert aligner.compare(tiny_ref, dumps, layers=["stem", "b*"]).verdict == "aligned"
    assert [layer.layer for layer in aligner.compare(tiny_ref, dumps, layers="d*").layers] == ["down"]
    with pytest.raises(AlignError, match="matches nothing_like_it"):
        aligner.compare(tiny_ref, dumps, layers="nothing_like_it")


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("kept", [0, 3, 1536, 3072, 6136])
def test_a_truncated_file_is_named_and_is_no_finding(tiny_ref, tmp_path, kept, replay):
    out = tiny.write_raw(tmp_path / "out", port())
    (out / "a.bin").write_bytes((out / "a.bin").read_bytes()[:kept])
    report = aligner.compare(tiny_ref, out, replay=replay)
    assert report.verdict == "incomplete"
    assert "a.bin" in report.gaps[0] and "ends early" in report.gaps[0]


def test_a_dump_that_pairs_with_nothing_is_reported(tiny_ref):
    report = aligner.compare(tiny_ref, port() | {"scratch": np.ones(7, np.float32)})
    assert report.verdict == "incomplete"
    assert [(layer.layer, layer.ref) for layer in report.layers if layer.status == "unchecked"] == [
        ("scratch", None)
    ]


def test_comparing_nothing_is_an_error(tiny_ref):
    with pytest.raises(AlignError, match="can be compared"):
        aligner.compare(tiny_ref, {"scratch": np.ones(7, np.float32)})


def test_a_users_tolerance_replaces_the_derived_one(tiny_ref):
    dumps = port(eps={"a": 2e-5})
    assert aligner.compare(tiny_ref, dumps).verdict == "diverged"
    assert aligner.compare(tiny_ref, dumps, atol=0.01).verdict == "aligned"
    assert aligner.compare(tiny_ref, dumps, tolerance={"a": {"atol": 0.01}}).verdict == "aligned"
    assert aligner.compare(tiny_ref, port(), atol=0, rtol=0).verdict == "diverged"


def test_exact_blames_the_first_layer_that_differs_at_all(tiny_ref):
    assert named(aligner.compare(tiny_ref, port(), exact=True)) == [("stem", "precision.rounding", "likely")]


def test_a_loose_reference_is_replayed_with_a_model_given_beside_it(tiny_ref, tmp_path):
    ref = tiny.write_raw(tmp_path / "ref", port())
    report = aligner.compare(ref, port(eps={"a": 1e-3}, skip=0), model=tiny_ref.parent / "tiny.onnx")
    assert named(report) == [("a", "norm.eps", "proved"), ("block", "residual.missing", "proved")]


def test_a_reference_read_from_reused_memory_is_blamed_and_not_the_port(tiny_ref):
    theirs = port()
    report = aligner.compare(theirs | {"a": theirs["block"]}, port(), model=tiny_ref.parent / "tiny.onnx")
    assert named(report) == [("a", "dump.reference", "likely")]


def test_two_headerless_sides_are_read_as_float32_and_that_is_said(tmp_path):
    ref, out = (
        tiny.write_raw(tmp_path / "ref", port()),
        tiny.write_raw(tmp_path / "out", port(), tiny.channel_last),
    )
    report = aligner.compare(ref, out)
    assert report.verdict == "aligned"
    assert any("read as float32" in note.message for note in report.notes)


def test_a_node_that_cannot_be_replayed_is_judged_from_the_dumps(tmp_path):
    nodes = [helper.make_node("Mystery", ["x"], ["m"], domain="lab"), helper.make_node("Relu", ["m"], ["y"])]
    model = tiny.save(tmp_path / "m.onnx", nodes, {"x": tiny.SHAPE}, ["y"], domains=["lab"])
    x = tiny.picture()
    ref = {"x": x, "m": np.sin(x), "y": np.maximum(np.sin(x), 0)}
    report = aligner.compare(ref, ref, model=model)
    assert (report.verdict, [layer.replayed for layer in report.layers]) == ("aligned", [True, False, True])
    wrong = {"x": x, "m": np.cos(x), "y": np.maximum(np.cos(x), 0)}
    assert [finding.layer for finding in aligner.compare(ref, wrong, model=model).findings] == ["m"]


def test_a_constant_input_draws_a_warning(tiny_ref, tmp_path):
    aligner.record(tiny_ref.parent / "tiny.onnx", "zeros", tmp_path / "ref")
    report = aligner.compare(tmp_path / "ref", port(np.zeros(tiny.SHAPE, np.float32)))
    assert report.verdict == "aligned"
    assert any(note.cause == "input.hides" and "constant" in note.message for note in report.notes)


@pytest.mark.parametrize("reference", ["integers", "headerless integers", "floats", "headerless floats"])
def test_a_scale_that_only_the_port_declares_is_no_fault(reference, tmp_path):
    rng = np.random.default_rng(0)
    steps = {name: rng.integers(-128, 128, (1, 8, 6, 6)).astype(np.int8) for name in "abc"}
    for name, values in steps.items():
        values = (values + np.float32(3)) * np.float32(0.05) if "floats" in reference else values
        if "headerless" in reference:
            values.tofile(tmp_path / f"{name}.bin")
        else:
            np.save(tmp_path / name, values)

    def verdict():
        tensors = [Tensor.of(name, values, quant=Quant((0.05,), (-3,))) for name, values in steps.items()]
        return aligner.compare(tmp_path, Trace.of("port", tensors)).verdict

    assert verdict() == "aligned"
    steps["b"] = steps["b"] // 2
    assert verdict() == "diverged"


def test_a_square_picture_of_one_channel_is_not_transposed_for_being_channel_last():
    picture = np.random.default_rng(0).normal(size=(1, 1, 8, 8)).astype(np.float32)
    port = Trace.of("port", [Tensor.of("a", picture.reshape(8, 8, 1), layout="hwc")])
    report = aligner.compare({"a": picture}, port)
    assert (report.verdict, [note for note in report.notes if note.cause == "dump.layout"]) == ("aligned", [])


def test_float16_weights_whose_subnormals_became_zero_are_no_fault(tmp_path):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 64)).astype(np.float32), rng.normal(0, 1e-3, (64, 64)).astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[1,64] x) => (float[1,64] y) { y = Gemm(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "dense.onnx")
    aligner.record(tmp_path / "dense.onnx", x, tmp_path / "ref")
    report = aligner.compare(tmp_path / "ref", {"y": x @ (w.astype(np.float16) * (np.abs(w) >= 2.0**-14))})
    assert (report.verdict, report.precision) == ("aligned", "float32 with float16 weights")


def test_an_unexplained_block_stays_a_fault_when_a_later_one_shows_16_bit_weights(tiny_ref):
    def half(weights):
        return weights.astype(np.float16).astype(np.float32)

    noise = np.random.default_rng(0).normal(size=(1, 8, 12, 16))
    weights = dict.fromkeys(tiny.CONVS, half) | {"down": lambda w: half(w)[:, :, ::-1, ::-1]}
    dumps = port(weights=weights, after={"a": lambda y: y + noise}, taps=("block", "down"))
    report = aligner.compare(tiny_ref, dumps, budget=10)
    assert "float16 weights" in report.precision
    assert [finding.layer for finding in report.findings] == ["block", "down"]


@pytest.mark.parametrize("offset", [0, 1e-4])
def test_a_mean_that_cancels_is_not_taken_for_a_16_bit_layer(tmp_path, offset):
    nodes = [helper.make_node("ReduceMean", ["x", "axes"], ["mean"]), helper.make_node("Tanh", ["x"], ["y"])]
    tiny.save(tmp_path / "m.onnx", nodes, {"x": (1, 40, 16)}, ["mean", "y"], {"axes": np.array([2])})
    x = np.random.default_rng(0).normal(size=(1, 40, 16)).astype("f4")
    x -= x.mean(2, keepdims=True) - np.float32(offset)
    aligner.record(tmp_path / "m.onnx", x, tmp_path / "ref")
    dumps = {"x": x, "mean": x[..., ::-1].cumsum(2)[..., -1:] / 16, "y": np.tanh(x)}
    assert aligner.compare(tmp_path / "ref", dumps).verdict == "aligned"
    assert aligner.compare(tmp_path / "ref", dumps | {"mean": dumps["mean"] + 0.01}).verdict == "diverged"


def test_a_sine_magnifies_the_rounding_of_a_16_bit_angle(tmp_path):
    nodes = [helper.make_node("Mul", ["x", "rate"], ["angle"]), helper.make_node("Sin", ["angle"], ["y"])]
    tiny.save(tmp_path / "m.onnx", nodes, {"x": (1, 500)}, ["y"], {"rate": np.array(30, "f4")})
    x = np.random.default_rng(0).normal(size=(1, 500)).astype("f2")
    aligner.record(tmp_path / "m.onnx", x.astype("f4"), tmp_path / "ref")
    assert aligner.compare(tmp_path / "ref", {"x": x, "y": np.sin(30 * x)}).verdict == "aligned"
    assert aligner.compare(tmp_path / "ref", {"x": x, "y": np.sin(31 * x)}).verdict == "diverged"


@pytest.mark.parametrize(
    ("before_the_tap", "after_it", "verdict"),
    [(0, 1e-8, "aligned"), (1e-8, 0, "aligned"), (0, 0, "diverged")],
)
def test_a_dump_may_lie_on_either_side_of_an_epsilon(tmp_path, before_the_tap, after_it, verdict):
    steps = [("Exp", ["x"], "power"), ("Add", ["power", "eps"], "safe"), ("Log", ["safe"], "y")]
    nodes = [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
    tiny.save(tmp_path / "m.onnx", nodes, {"x": (1, 500)}, ["y"], {"eps": np.array(1e-8, "f4")})
    x = np.random.default_rng(0).uniform(-20, 3, (1, 500)).astype("f4")
    aligner.record(tmp_path / "m.onnx", x, tmp_path / "ref")
    power = np.exp(x) + np.float32(before_the_tap)
    dumps = {"layer_0": power, "layer_1": np.log(power + np.float32(after_it))}
    for names in (dumps, ("power", "y"), ("safe", "y")):
        renamed = dict(zip(names, dumps.values(), strict=True))
        assert aligner.compare(tmp_path / "ref", renamed).verdict == verdict


def test_a_test_for_equality_does_not_raise_the_floor(tmp_path):
    nodes = [
        helper.make_node("MaxPool", ["x"], ["top"], kernel_shape=[2]),
        helper.make_node("Slice", ["x", "start", "stop", "axis"], ["left"]),
        helper.make_node("Equal", ["top", "left"], ["peak"]),
        helper.make_node("Cast", ["peak"], ["mask"], to=1),
        helper.make_node("Mul", ["left", "mask"], ["y"]),
    ]
    bounds = {"start": np.array([0]), "stop": np.array([-1]), "axis": np.array([2])}
    tiny.save(tmp_path / "m.onnx", nodes, {"x": (1, 1, 500)}, ["y"], bounds)
    x = np.random.default_rng(0).normal(size=(1, 1, 500)).astype("f4")
    aligner.record(tmp_path / "m.onnx", x, tmp_path / "ref")
    y = x[..., :-1] * (x[..., :-1] >= x[..., 1:])
    assert aligner.compare(tmp_path / "ref", {"x": x, "y": y}).verdict == "aligned"
    assert named(aligner.compare(tmp_path / "ref", {"x": x, "y": 1.002 * y})) == [
        ("y", "scale.constant", "proved")
    ]


def test_a_dumped_mask_may_have_any_large_negative_value(tmp_path):
    steps = [
        ("Mul", ["hidden", "lowest"], "mask"),
        ("MatMul", ["x", "x"], "scores"),
        ("Add", ["scores", "mask"], "masked"),
    ]
    steps += [("Softmax", ["masked"], "shares"), ("MatMul", ["shares", "x"], "y")]
    nodes = [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
    inputs = {
        "x": np.random.default_rng(0).normal(size=(1, 8, 8)).astype("f4"),
        "hidden": np.float32([[[0] * 5 + [1] * 3]]),
    }
    tiny.save(
        tmp_path / "m.onnx",
        nodes,
        {n: x.shape for n, x in inputs.items()},
        ["y"],
        {"lowest": np.array(-3e38, "f4")},
    )
    aligner.record(tmp_path / "m.onnx", inputs, tmp_path / "ref")

    def verdict(mask):
        powers = np.exp(inputs["x"] @ inputs["x"] + mask)
        y = powers / powers.sum(-1, keepdims=True) @ inputs["x"]
        return aligner.compare(tmp_path / "ref", {"mask": mask, "y": y}).verdict

    assert verdict(-1e4 * inputs["hidden"]) == "aligned"
    assert verdict(-1e4 * np.roll(inputs["hidden"], 1)) == verdict(-5 * inputs["hidden"]) == "diverged"
