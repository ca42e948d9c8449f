"""Time and peak memory of whole commands as a job grows tenfold in layers, in bytes and in samples.

The network is a stack of Conv, BatchNorm and ReLU, and its port has a wrong epsilon in one layer.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import SCRIPTS, Job

# layers, picture size, samples
SIZES = {
    "tiny": (3, 8, 1),
    "base": (100, 48, 1),
    "10x layers": (1000, 48, 1),
    "10x bytes": (100, 152, 1),
    "10 samples": (100, 48, 10),
    "10 small samples": (100, 16, 10),
    "100 small samples": (100, 16, 100),  # 100 of the base size would time the disk
}
CHANNELS = 16


def write_models(folder, layers, size):
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    for name, wrong in (("right", None), ("wrong", layers // 2)):
        random, nodes, constants, x = np.random.default_rng(0), [], {}, "input"
        for index in range(layers):
            kernels = random.normal(0, 0.02, (CHANNELS, CHANNELS, 3, 3))
            parts = [kernels, *random.uniform(0.3, 0.6, (4, CHANNELS))]
            names = [f"{part}{index}" for part in ("w", "gamma", "beta", "mean", "variance")]
            constants |= {key: values.astype(np.float32) for key, values in zip(names, parts, strict=True)}
            eps = 1e-3 if index == wrong else 1e-5
            nodes += [
                helper.make_node("Conv", [x, names[0]], [f"conv{index}"], pads=[1] * 4),
                helper.make_node(
                    "BatchNormalization", [f"conv{index}", *names[1:]], [f"bn{index}"], epsilon=eps
                ),
                helper.make_node("Relu", [f"bn{index}"], [x := f"relu{index}"]),
            ]
        ends = [helper.make_tensor_value_info(end, 1, (1, CHANNELS, size, size)) for end in ("input", x)]
        weights = [numpy_helper.from_array(values, key) for key, values in constants.items()]
        graph = helper.make_graph(nodes, name, ends[:1], ends[1:], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, Path(folder, f"{name}.onnx"))


def row(folder, layers, size, samples):
    # A child's peak memory starts at its parent's, so the models are made in another process.
    script = f"from benchmarks.scaling import write_models; write_models({str(folder)!r}, {layers}, {size})"
    subprocess.run([sys.executable, "-c", script], check=True)
    align, ref, out = SCRIPTS / "align", folder / "ref", folder / "out"
    inputs = [f"--input=random:{seed}" for seed in range(samples)]
    Job("", [align, "record", folder / "wrong.onnx", *inputs, "-o", out], "Recorded").run()
    jobs = [
        Job("", [align, "record", folder / "right.onnx", *inputs, "-o", ref], "Recorded"),
        Job("", [align, "compare", ref, out], "proved  norm.eps"),
        Job("", [align, "compare", "--no-replay", ref, out], "DIVERGED"),
        Job("", [align, "inspect", ref], "tensors"),
        Job("", [align, "extract", ref, out, f"bn{layers // 2}", "-o", folder / "test"], "Wrote"),
    ]
    for job in jobs:
        job.run()
    return " | ".join(f"{job.seconds[0]:.2f} s, {job.megabytes:.0f} MB" for job in jobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help=f"some of: {', '.join(SIZES)}")
    print("| job | `record` | `compare` | `--no-replay` | `inspect` | `extract` |\n|---|---|---|---|---|---|")
    for name in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {row(Path(folder), *SIZES[name])} |", flush=True)
    helping = Job("", [SCRIPTS / "align", "--help"], "Usage")
    for _ in range(6):
        helping.run()
    print(f"\n`align --help`: {helping.median:.3f} s")


if __name__ == "__main__":
    main()
