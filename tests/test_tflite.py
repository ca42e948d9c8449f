"""Lowering .tflite models: each operator's replay must agree with LiteRT's reference kernels."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import aligner
from aligner.api import open_model
from aligner.errors import AlignError
from aligner.trace.opening import read_trace
from benchmarks.accuracy.int8.flatbuffer import Writer
from tests.replaying import worst_errors

pytest.importorskip("ai_edge_litert", reason="needs the litert extra")

MAP = (1, 6, 8, 4)
SAME, VALID = 0, 1
FORMATS = {"float32": (None, 0), "int8": (1 / 32, -9), "uint8": (1 / 32, 119), "int16": (1 / 8192, 0)}


class Model(Writer):
    """A model in which all tensors have one type."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.inputs, self.outputs = dtype, [], []
        self.scale, self.zero = FORMATS[dtype]
        self.rng = np.random.default_rng(0)

    def x(self, *shape):
        self.inputs.append(self.tensor(shape or MAP, self.dtype, self.scale, self.zero))
        return self.inputs[-1]

    def y(self, *shape, wider=1, scale=None, zero=None):
        scale = self.scale and (scale or self.scale * wider)
        self.outputs.append(self.tensor(shape or MAP, self.dtype, scale, self.zero if zero is None else zero))
        return [self.outputs[-1]]

    def values(self, *shape):
        real = self.rng.uniform(-2, 2, shape)
        stored = np.rint(real / self.scale) + self.zero if self.scale else real
        return self.constant(stored, self.dtype, scale=self.scale, zero=self.zero)

    def parameters(self, *shape, axis=0):
        """Weights, with a scale per channel where the type allows it, and a bias."""
        channels = shape[axis]
        weights, bias = self.rng.integers(-127, 128, shape), self.rng.uniform(-1, 1, channels)
        if not self.scale:
            return [self.constant(weights / 500, "float32"), self.constant(bias, "float32")]
        unsigned = self.dtype == "uint8"
        scale = np.float32(self.rng.uniform(1, 3, 1 if unsigned else channels) / 1000)
        kind, zero = ("uint8", 128) if unsigned else ("int8", 0)
        summed = scale * self.scale
        return [
            self.constant(weights + zero, kind, scale=scale, zero=zero, axis=axis),
            self.constant(bias / summed, "int64" if self.dtype == "int16" else "int32", scale=summed),
        ]

    def unit(self, signed=False):
        """The output format that the kernels of softmax, logistic and tanh demand."""
        if self.dtype == "int16":
            return self.y(scale=2**-15)
        lowest = -128 * (self.dtype == "int8")
        return self.y(scale=2**-7, zero=lowest + 128) if signed else self.y(scale=2**-8, zero=lowest)

    def save(self, folder):
        (folder / "m.tflite").write_bytes(self.content(self.inputs, self.outputs))
        return folder / "m.tflite"


def strides(down, across, padding, **more):
    return {"strideH": down, "strideW": across, "padding": padding, **more}


def conv(m, shape=(1, 3, 8, 5), inputs=4, **options):
    options = strides(2, 1, SAME, fusedActivationFunction=3) | options
    m.operator("CONV_2D", [m.x(), *m.parameters(shape[3], 3, 2, inputs)], m.y(*shape), "Conv2D", **options)


def depthwise(m):
    inputs, options = [m.x(), *m.parameters(1, 3, 3, 8, axis=3)], strides(1, 2, SAME, depthMultiplier=2)
    m.operator("DEPTHWISE_CONV_2D", inputs, m.y(1, 6, 4, 8), "DepthwiseConv2D", **options)


def transposed(m, size, kernel, padding):
    weights, bias = m.parameters(3, kernel, kernel, 4)
    inputs = [m.constant([1, *size, 3]), weights, m.x(), bias]
    m.operator("TRANSPOSE_CONV", inputs, m.y(1, *size, 3), "TransposeConv", **strides(2, 2, padding))


def dense(m, shape, width, result, **options):
    inputs = [m.x(*shape), *m.parameters(result[-1], width)]
    m.operator("FULLY_CONNECTED", inputs, m.y(*result, wider=2), "FullyConnected", **options)


def pool(m, kind):
    options = strides(2, 2, SAME, filterHeight=3, filterWidth=4)
    m.operator(kind, [m.x()], m.y(1, 3, 4, 4), "Pool2D", **options)


def reduce(m, kind, axes, *shape):
    m.operator(kind, [m.x(), m.constant(axes)], m.y(*shape), "Reducer", keepDims=len(shape) == 4)


def setting(m, kind, shape, *settings, table=None, source=MAP, **options):
    m.operator(kind, [m.x(*source), *map(m.constant, settings)], m.y(*shape), table, **options)


def resize(m, kind, **options):
    table = kind.title().replace("_", "")
    exact = (21, 15) if options.get("alignCorners") else (12, 32)
    size = exact if m.dtype in ("int8", "int16") and "BILINEAR" in kind else (11, 12)
    setting(m, kind, (1, *size, 4), size, table=table, **options)


def strided(m, shape, *bounds, **masks):
    setting(m, "STRIDED_SLICE", shape, *bounds, table="StridedSlice", **masks)


def prelu(m):
    """16-bit activations go with 8-bit slopes."""
    slopes = (
        m.constant([[[90, -20, 7, 127]]], "int8", scale=0.01) if m.dtype == "int16" else m.values(1, 1, 4)
    )
    m.operator("PRELU", [m.x(), slopes], m.y(wider=2))


def flatten_by_shape(m):
    """As Keras spells Flatten when the batch size is open."""
    x, shape, batch, wanted = m.x(), *(m.tensor(dims, "int32") for dims in ([4], [], [2]))
    m.operator("SHAPE", [x], [shape], "Shape", outType=2)
    bounds = map(m.constant, ([0], [1], [1]))
    m.operator("STRIDED_SLICE", [shape, *bounds], [batch], "StridedSlice", shrinkAxisMask=1)
    m.operator("PACK", [batch, m.constant(192)], [wanted], "Pack", valuesCount=2)
    m.operator("RESHAPE", [x, wanted], m.y(1, 192))


def half_weights(m):
    weights = m.tensor((5, 1, 1, 4), "float32")
    m.operator("DEQUANTIZE", [m.constant(m.rng.normal(size=(5, 1, 1, 4)), "float16")], [weights])
    inputs = [m.x(), weights, m.values(5)]
    m.operator("CONV_2D", inputs, m.y(1, 6, 8, 5), "Conv2D", **strides(1, 1, VALID))


def inverse_root(m):
    positive = m.tensor(MAP, m.dtype, m.scale, m.zero)
    m.operator(
        "MAXIMUM",
        [
            m.x(),
            m.constant(
                np.rint(0.25 / m.scale) + m.zero if m.scale else 0.25, m.dtype, scale=m.scale, zero=m.zero
            ),
        ],
        [positive],
    )
    m.operator("RSQRT", [positive], m.y())


def there_and_back(m):
    coarse, fine = m.tensor(MAP, "int8", 0.05, 3), m.tensor(MAP, "uint8", 0.02, 100)
    m.operator("QUANTIZE", [m.x()], [coarse])
    m.operator("QUANTIZE", [coarse], [fine])
    m.operator("DEQUANTIZE", [fine], m.y())


PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]
OPERATORS = {
    "conv": conv,
    "conv dilated": lambda m: conv(
        m, (1, 2, 5, 5), **strides(1, 1, VALID), dilationHFactor=2, dilationWFactor=3
    ),
    "conv grouped": lambda m: conv(m, (1, 3, 8, 6), inputs=2, fusedActivationFunction=2),
    "depthwise": depthwise,
    "transposed same": lambda m: transposed(m, (12, 16), 3, SAME),
    "transposed valid": lambda m: transposed(m, (14, 18), 3, VALID),
    "dense on a map": lambda m: dense(m, MAP, 192, (1, 7), fusedActivationFunction=1),
    "dense keeping axes": lambda m: dense(m, MAP, 4, (1, 6, 8, 3), keepNumDims=True),
    "average pool": lambda m: pool(m, "AVERAGE_POOL_2D"),
    "max pool": lambda m: pool(m, "MAX_POOL_2D"),
    "mean": lambda m: reduce(m, "MEAN", [1, 2], 1, 4),
    "mean of rows": lambda m: reduce(m, "MEAN", [1], 1, 8, 4),
    "mean of channels": lambda m: reduce(m, "MEAN", [-1], 1, 6, 8, 1),
    "sum": lambda m: reduce(m, "SUM", [2], 1, 6, 1, 4),
    "largest": lambda m: reduce(m, "REDUCE_MAX", [1, 2], 1, 4),
    "add": lambda m: m.operator("ADD", [m.x(), m.x()], m.y(wider=1.7), "Add", fusedActivationFunction=1),
    "sub a constant": lambda m: m.operator("SUB", [m.x(), m.values(8, 1)], m.y(wider=1.9), "Sub"),
    "mul by a vector": lambda m: m.operator("MUL", [m.x(), m.x(4)], m.y(wider=3), "Mul"),
    "maximum": lambda m: m.operator("MAXIMUM", [m.x(), m.values()], m.y()),
    "prelu": prelu,
    "matmul": lambda m: m.operator(
        "BATCH_MATMUL", [m.x(), m.x(1, 6, 5, 4)], m.y(1, 6, 8, 5, wider=8), "BatchMatMul", adjY=True
    ),
    "concat": lambda m: m.operator(
        "CONCATENATION", [m.x(), m.values(1, 6, 2, 4)], m.y(1, 6, 10, 4), "Concatenation", axis=-2
    ),
    "split": lambda m: m.operator(
        "SPLIT", [m.constant(3), m.x()], m.y(1, 6, 8, 2) + m.y(1, 6, 8, 2), "Split", numSplits=2
    ),
    "unpack": lambda m: m.operator(
        "UNPACK", [m.x(1, 2, 8, 4)], m.y(1, 8, 4) + m.y(1, 8, 4), "Unpack", num=2, axis=1
    ),
    "pad": lambda m: setting(m, "PAD", (1, 9, 11, 5), PADS),
    "pad with a value": lambda m: m.operator(
        "PADV2", [m.x(), m.constant(PADS), m.values()], m.y(1, 9, 11, 5)
    ),
    "mirror pad": lambda m: setting(m, "MIRROR_PAD", (1, 9, 11, 5), PADS, table="MirrorPad"),
    "reshape": lambda m: setting(m, "RESHAPE", (1, 4, 16, 3), [1, 4, 16, 3]),
    "flatten by shape": flatten_by_shape,
    "squeeze": lambda m: setting(m, "SQUEEZE", (6, 8, 4), table="Squeeze"),
    "expand": lambda m: setting(m, "EXPAND_DIMS", (1, 6, 1, 4), 2, source=(1, 6, 4)),
    "transpose": lambda m: setting(m, "TRANSPOSE", (1, 4, 6, 8), [0, 3, 1, 2]),
    "slice": lambda m: setting(m, "SLICE", (1, 3, 6, 2), [0, 1, 2, 1], [1, 3, -1, 2]),
    "strided slice": lambda m: strided(
        m, (1, 3, 8, 2), [0, 1, 0, -3], [1, 6, 0, -1], [1, 2, -1, 1], beginMask=4, endMask=4
    ),
    "strided row": lambda m: strided(m, (1, 8, 4), [0, -1, 0, 0], [1, 0, 8, 4], [1] * 4, shrinkAxisMask=2),
    "depth to space": lambda m: setting(
        m, "DEPTH_TO_SPACE", (1, 4, 6, 2), table="DepthToSpace", source=(1, 2, 3, 8), blockSize=2
    ),
    "space to depth": lambda m: setting(
        m, "SPACE_TO_DEPTH", (1, 3, 4, 16), table="SpaceToDepth", blockSize=2
    ),
    **{
        f"{kind.lower()} {rule}": lambda m, kind=kind, rule=rule: resize(
            m, kind, **{rule: True} if rule else {}
        )
        for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for rule in ("", "alignCorners", "halfPixelCenters")
    },
    "softmax": lambda m: m.operator("SOFTMAX", [m.x()], m.unit(), "Softmax", beta=0.5),
    "logistic": lambda m: m.operator("LOGISTIC", [m.x()], m.unit()),
    "tanh": lambda m: m.operator("TANH", [m.x()], m.unit(signed=True)),
    "leaky relu": lambda m: m.operator("LEAKY_RELU", [m.x()], m.y(wider=0.9), "LeakyRelu", alpha=0.2),
    **{
        kind.lower(): lambda m, kind=kind: m.operator(kind, [m.x()], m.y(wider=0.9))
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH")
    },
    "square": lambda m: m.operator("SQUARE", [m.x()], m.y()),
    "squared difference": lambda m: m.operator("SQUARED_DIFFERENCE", [m.x(), m.x(1, 6, 8, 1)], m.y(wider=9)),
    "inverse root": inverse_root,
    "float16 weights": half_weights,
    "quantise": there_and_back,
}
NO_KERNEL = {
    *(
        (name, dtype)
        for name in ("float16 weights", "quantise", "square")
        for dtype in ("int8", "uint8", "int16")
    ),
    *((name, "int16") for name in ("depth to space", "space to depth", "relu_n1_to_1", "hard_swish")),
    *((name, dtype) for name in ("squared difference", "inverse root") for dtype in ("uint8", "int16")),
    ("matmul", "uint8"),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, dtype) for n in OPERATORS for dtype in FORMATS if (n, dtype) not in NO_KERNEL]
)
def test_an_operator_replays_as_litert_runs_it(name, dtype, tmp_path):
    model = Model(dtype)
    OPERATORS[name](model)
    aligner.record(model.save(tmp_path), "random", tmp_path / "ref")
    errors = worst_errors(tmp_path / "ref")
    assert len(errors) >= len(model.outputs)
    assert max(errors.values()) <= (2 if (name, dtype) == ("tanh", "int16") else 1)  # it is a table


@pytest.mark.parametrize(
    "name", ["vww_float", "resnet8_int8", "kws_int8", "micro_speech_int8", "person_detect_int8"]
)
def test_a_public_model_replays_as_litert_runs_it(name, shared, tmp_path):
    aligner.record(shared / "models" / f"{name}.tflite", "random", tmp_path)
    errors = worst_errors(tmp_path)
    assert len(errors) == len(read_trace(tmp_path).sample(0).tensors) - 1
    assert max(errors.values()) <= 1


def test_the_dump_holds_integers_as_stored_and_the_graph_real_values_channel_first(tmp_path):
    model = Model("int8")
    depthwise(model)
    aligner.record(model.save(tmp_path), "random", tmp_path / "ref")
    trace = read_trace(tmp_path / "ref")
    given, result = trace.sample(0).tensors
    assert (given.op, result.op, result.aliases) == ("Input", "Conv", ("op_0",))
    assert (result.dtype, result.shape, result.layout) == ("int8", (1, 6, 4, 8), "hwc")
    assert (result.quant.scale, result.quant.zero_point) == ((1 / 32,), (-9,))
    graph = open_model(trace.model)
    node = graph.producer[result.name]
    assert (node.attrs["group"], node.attrs["pads"]) == (4, (1, 0, 1, 1))
    assert graph.constants[node.inputs[1]].shape == (8, 1, 3, 3)
    assert graph.grids[node.inputs[1]].quant.axis == 0


def hybrid(m):
    weights = m.constant(m.rng.integers(-127, 128, (3, 16)), "int8", scale=0.01)
    m.operator("FULLY_CONNECTED", [m.x(1, 16), weights, m.values(3)], m.y(1, 3), "FullyConnected")


UNLOWERED = {
    "FLOOR": ("float32", lambda m: m.operator("FLOOR", [m.x()], m.y())),
    "FULLY_CONNECTED": ("float32", hybrid),
    "RESIZE_BILINEAR": (
        "int16",
        lambda m: setting(m, "RESIZE_BILINEAR", (1, 11, 12, 4), [11, 12], table="ResizeBilinear"),
    ),
}


@pytest.mark.parametrize("kind", UNLOWERED)
def test_an_operator_with_no_faithful_spelling_is_kept_under_its_own_name(kind, tmp_path):
    dtype, build = UNLOWERED[kind]
    model = Model(dtype)
    build(model)
    aligner.record(model.save(tmp_path), "random", tmp_path / "ref")
    node = open_model(tmp_path / "m.tflite").nodes[-1]
    assert (node.domain, node.op) == ("tflite", kind)
    assert read_trace(tmp_path / "ref").sample(0).tensors[-1].op == kind


def test_an_operator_that_litert_lacks_is_named(tmp_path):
    model = Model("float32")
    model.operator("SignalWindow", [model.x()], model.y())
    with pytest.raises(AlignError, match="SignalWindow"):
        aligner.record(model.save(tmp_path), "random", tmp_path / "ref")


def test_an_lstm_starts_each_sample_afresh(shared, tmp_path):
    aligner.record(shared / "models" / "mnist_lstm_int8.tflite", ["random", "random"], tmp_path)
    first, second = (read_trace(tmp_path).sample(index).tensors[1] for index in range(2))
    assert first.op == "UNIDIRECTIONAL_SEQUENCE_LSTM"
    np.testing.assert_array_equal(first.array(), second.array())


@pytest.fixture
def tiny(tmp_path):
    """An int8 model of 2x2 pixels, whose input spans -3.72 to 4.25."""
    model = Model("int8")
    model.operator("RELU", [model.x(1, 2, 2, 3)], model.y(1, 2, 2, 3))
    return model.save(tmp_path)


def recorded_input(model, source, **options):
    (raw,) = aligner.record(model, source, model.parent / "ref", **options)
    return np.fromfile(raw, np.int8)[:3].tolist()


def test_floats_for_a_quantised_input_are_real_values_and_integers_are_as_stored(tiny):
    assert recorded_input(tiny, np.resize([1.0, -0.5, 0], (2, 2, 3))) == [23, -25, -9]
    assert recorded_input(tiny, np.resize([1, -5, 0], (2, 2, 3))) == [1, -5, 0]
    assert recorded_input(tiny, "zeros") == [-9] * 3
    with pytest.raises(AlignError, match=r"spans -3\.719 to 4\.25.*save them as int8"):
        recorded_input(tiny, np.resize([100.0, -90, 7], (2, 2, 3)))


def test_an_image_fills_a_quantised_input_unless_it_is_to_be_normalised(tiny):
    image = tiny.with_name("x.png")
    Image.new("RGB", (2, 2), (0, 51, 255)).save(image)
    assert recorded_input(tiny, image) == [-128, -77, 127]
    assert recorded_input(tiny, image, mean=[0.5], std=[0.5]) == [-41, -28, 23]


def test_a_damaged_model_is_read_or_refused_by_name(tiny):
    content, refused = tiny.read_bytes(), 0
    cut = [content[:size] for size in range(0, len(content), 16)]
    flipped = [content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :] for at in range(len(content))]
    for damaged in cut + flipped:
        tiny.write_bytes(damaged)
        try:
            open_model(tiny)
        except AlignError as error:
            assert "m.tflite" in str(error)
            refused += 1
    assert refused >= len(cut)


def test_without_the_extra_the_message_says_how_to_install_it(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(AlignError, match=r"pip install 'aligner\[litert\]'"):
        aligner.record(tiny, "random", tiny.parent / "ref")


def test_reading_a_graph_loads_no_runtime(tiny):
    script = (
        "import sys, pathlib, aligner.model.tflite as t; t.read_graph(pathlib.Path(sys.argv[1]));"
        "print([m for m in ('onnx', 'onnxruntime', 'ai_edge_litert.interpreter') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny], text=True).strip() == "[]"


def outputs_by_number(path, x, folder):
    """Each operator's output from LiteRT's optimised kernels, as headerless files."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        str(path), experimental_op_resolver_type=kernels, experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    folder.mkdir()
    for op in interpreter._get_ops_details():
        interpreter.get_tensor(op["outputs"][0]).tofile(folder / f"op_{op['index']}.bin")
    return folder


@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
def test_a_dump_of_each_operator_may_hold_unpacked_weights(tmp_path):
    half_weights(model := Model("float32"))
    x = model.rng.normal(size=MAP).astype("f4")
    aligner.record(path := model.save(tmp_path), x, tmp_path / "ref")
    out = outputs_by_number(path, x, tmp_path / "out")
    assert aligner.compare(tmp_path / "ref", out).verdict == "aligned"
    (2 * np.fromfile(out / "op_0.bin", "f4")).tofile(out / "op_0.bin")
    assert aligner.compare(tmp_path / "ref", out).findings[0].layer == "op_0"


@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
def test_a_channel_last_port_does_not_turn_the_sequences_of_a_channel_last_model(tmp_path):
    m = Model("float32")
    rows, bent, picture = (m.tensor(shape, "float32") for shape in [(1, 12, 4), (1, 12, 4), (1, 1, 12, 4)])
    m.operator("TANH", [m.x(1, 12, 4)], [rows])
    m.operator("LOGISTIC", [rows], [bent])
    m.operator("RESHAPE", [bent, m.constant([1, 1, 12, 4])], [picture])
    m.operator(
        "CONV_2D", [picture, *m.parameters(5, 1, 3, 4)], m.y(1, 1, 12, 5), "Conv2D", **strides(1, 1, SAME)
    )
    x = m.rng.normal(size=(1, 12, 4)).astype("f4")
    aligner.record(path := m.save(tmp_path), x, tmp_path / "ref")
    report = aligner.compare(tmp_path / "ref", outputs_by_number(path, x, tmp_path / "out"))
    assert report.verdict == "aligned" and [note.cause for note in report.notes] == ["layout.channel_last"]


def test_a_loop_with_results_that_nothing_reads_is_recorded(tmp_path):
    m = Model("float32")
    main = m.graph
    for part in ("condition", "body"):
        m.graph = m.schema.SubGraphT(tensors=[], operators=[], name=part)
        m.model.subgraphs.append(m.graph)
        m.graph.inputs = count, x, kept = [m.tensor((), "int32"), *(m.tensor(MAP, "float32") for _ in "xk")]
        if part == "condition":
            m.graph.outputs = [m.tensor((), "bool")]
            m.operator("LESS", [count, m.constant(3)], m.graph.outputs)
        else:
            m.graph.outputs = [m.tensor((), "int32"), m.tensor(MAP, "float32"), kept]
            m.operator("ADD", [count, m.constant(1)], m.graph.outputs[:1], "Add")
            m.operator("ADD", [x, kept], m.graph.outputs[1:2], "Add")
    m.graph = main
    x = m.x()
    results = [m.tensor((), "int32"), *m.y(), m.tensor(MAP, "float32")]
    m.operator("WHILE", [m.constant(0), x, x], results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    ones = np.ones(MAP, "f4")
    aligner.record(m.save(tmp_path), ones, tmp_path / "ref")
    assert aligner.compare(tmp_path / "ref", {"output": 4 * ones}).verdict == "aligned"
    assert aligner.compare(tmp_path / "ref", {"output": 3 * ones}).verdict == "diverged"
