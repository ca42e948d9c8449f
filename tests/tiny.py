"""A small residual network as an ONNX model, and a numpy port of it that can be told to go wrong."""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

CONVS = {"stem": (3, 8, 1), "a": (8, 8, 1), "b": (8, 8, 1), "down": (8, 12, 2)}  # in, out, stride
SHAPE = (1, 3, 12, 16)
BLOCKS = ("stem", "block", "logits")


def _weights():
    random = np.random.default_rng(5)
    weights = {"fc.weight": random.normal(0, 0.1, (10, 12 * 3 * 4)), "fc.bias": random.normal(0, 0.1, 10)}
    for name, (inputs, outputs, _) in CONVS.items():
        variance = np.exp(random.uniform(-4, 0, outputs))
        kernels = random.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, 3, 3))
        weights[f"{name}.weight"] = kernels * np.sqrt(variance)[:, None, None, None]
        weights[f"{name}.gamma"] = random.uniform(0.6, 1.4, outputs)
        weights[f"{name}.beta"] = random.normal(0.2, 0.3, outputs)
        weights[f"{name}.mean"] = random.normal(0, 0.3, outputs) * np.sqrt(variance)
        weights[f"{name}.variance"] = variance
    return {name: values.astype(np.float32) for name, values in weights.items()}


WEIGHTS = _weights()


def picture(seed=0):
    return np.random.default_rng(seed).normal(0, 1, SHAPE).astype(np.float32)


def folded(name, eps=1e-5):
    gain = WEIGHTS[f"{name}.gamma"] / np.sqrt(WEIGHTS[f"{name}.variance"] + np.float32(eps))
    return WEIGHTS[f"{name}.weight"] * gain[:, None, None, None], WEIGHTS[f"{name}.beta"] - WEIGHTS[
        f"{name}.mean"
    ] * gain


def write_model(path, fold=False, shape=SHAPE, **saving):
    nodes, constants = [], {name: WEIGHTS[name] for name in ("fc.weight", "fc.bias")}

    def add(op, inputs, output, **attributes):
        nodes.append(helper.make_node(op, inputs, [output], f"{output}/{op}", **attributes))
        return output

    def conv(name, x):
        window = {"pads": [1] * 4, "strides": [CONVS[name][2]] * 2}
        if fold:
            constants[f"{name}.weight"], constants[f"{name}.bias"] = folded(name)
            return add("Conv", [x, f"{name}.weight", f"{name}.bias"], f"{name}.bn", **window)
        parts = [f"{name}.{part}" for part in ("weight", "gamma", "beta", "mean", "variance")]
        constants.update({part: WEIGHTS[part] for part in parts})
        return add(
            "BatchNormalization",
            [add("Conv", [x, parts[0]], f"{name}.conv", **window), *parts[1:]],
            f"{name}.bn",
        )

    stem = add("Relu", [conv("stem", "input")], "stem")
    branch = conv("b", add("Relu", [conv("a", stem)], "a"))
    block = add("Relu", [add("Add", [branch, stem], "sum")], "block")
    pool = add(
        "MaxPool", [add("Relu", [conv("down", block)], "down")], "pool", kernel_shape=[2, 2], strides=[2, 2]
    )
    add("Gemm", [add("Flatten", [pool], "flat"), "fc.weight", "fc.bias"], "logits", transB=1)
    save(path, nodes, {"input": shape}, ["logits"], constants, **saving)
    return path


def save(path, nodes, inputs, outputs, constants=(), domains=(), **saving):
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in inputs.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(values, name) for name, values in dict(constants).items()],
    )
    opsets = [helper.make_opsetid("", 20), *(helper.make_opsetid(domain, 1) for domain in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **saving)
    return path


def port(x=None, *, eps=(), pads=(), weights=(), after=(), skip=1, store=None, taps=None):
    """Its dumps. `eps`, `pads`, `weights` and `after` go by layer; the last two hold functions."""
    dumps = {}

    def keep(name, y):
        y = dict(after).get(name, lambda y: y)(y)
        dumps[name] = y = (y.astype(store) if store else y).astype(np.float32)
        return y

    def conv(name, x):
        kernels, bias = folded(name, dict(eps).get(name, 1e-5))
        kernels = dict(weights).get(name, lambda w: w)(kernels)
        stride, pad = CONVS[name][2], dict(pads).get(name, (1, 1))
        patches = sliding_window_view(np.pad(x[0], [(0, 0), pad, pad]), (3, 3), (1, 2))[:, ::stride, ::stride]
        return (np.einsum("chwij,ocij->ohw", patches, kernels) + bias[:, None, None])[None]

    stem = keep("stem", np.maximum(conv("stem", keep("input", picture() if x is None else x)), 0))
    branch = keep("b.bn", conv("b", keep("a", np.maximum(conv("a", stem), 0))))
    down = keep("down", np.maximum(conv("down", keep("block", np.maximum(branch + skip * stem, 0))), 0))
    pool = keep("pool", sliding_window_view(down, (2, 2), (2, 3))[:, :, ::2, ::2].max(axis=(4, 5)))
    keep("logits", np.resize(pool, (1, 144)) @ WEIGHTS["fc.weight"].T + WEIGHTS["fc.bias"])
    return {name: values for name, values in dumps.items() if taps is None or name in taps}


def in_bytes(w):
    step = np.abs(w).max() / 127
    return np.rint(w / step) * step


def write_raw(folder, dumps, convert=lambda values: values):
    folder.mkdir(exist_ok=True)
    for name, values in dumps.items():
        np.ascontiguousarray(convert(values)).tofile(folder / f"{name}.bin")
    return folder


def channel_last(values):
    return np.moveaxis(values, 1, -1)


def named(report):
    return [(finding.layer, finding.cause, finding.confidence) for finding in report.findings]
