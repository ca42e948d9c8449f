"""Correct dumps from other people's runtimes pass with no options."""

import numpy as np
import pytest

import aligner
from benchmarks.accuracy import runtimes, tables
from benchmarks.accuracy.cnn import pictures
from benchmarks.accuracy.mistakes.kind import weighted
from benchmarks.accuracy.mistakes.weights import edit_weights
from benchmarks.accuracy.port.runner import Port
from benchmarks.accuracy.port.style import Style, rounded
from benchmarks.accuracy.port.table import network
from benchmarks.accuracy.score import Examiner


@pytest.fixture(scope="module")
def examiner(tmp_path_factory):
    return Examiner(tmp_path_factory.mktemp("references"))


@pytest.mark.parametrize(
    ("model", "density"),
    [
        ("residual.unfolded", "layers"),
        ("residual.folded", "logits"),
        ("mobile.folded", "layers"),
        ("mobile.unfolded", "blocks"),
        ("plain.folded", "layers"),
        ("decoder.unfolded", "layers"),
        ("audio.folded", "blocks"),
    ],
)
@pytest.mark.parametrize("runtime", ["runtime.onnxruntime", "runtime.pytorch", "runtime.openvino"])
def test_a_runtime_with_its_defaults_is_aligned(examiner, tmp_path, runtime, model, density):
    if runtimes.absent(runtime):
        pytest.skip(f"needs {' and '.join(runtimes.absent(runtime))}")
    case = runtimes.build(f"{runtime}/{model}/0", density=density)
    outcome, reports = examiner.examine(case, case.write(tmp_path / "out"), ["align"])
    assert outcome.marks["align"].passed, tables.miss(outcome)
    assert [layer.status for layer in reports["align"].layers] == ["ok"] * len(case.layers)


def with_bfloat16_products(model, density):
    """As OpenVINO runs on a CPU that has them: float32 sums and outputs."""
    port = Port(network(model), Style(density=density, fold=True))
    for step in filter(weighted, port.steps):
        step.before.append(lambda x, run: rounded(x, "bfloat16"))
        edit_weights(step, lambda w: rounded(rounded(w, "float16"), "bfloat16"))
    return port


@pytest.mark.parametrize("density", ["layers", "blocks"])
@pytest.mark.parametrize("model", ["mobile.unfolded", "audio.folded"])
def test_bfloat16_products_are_a_practice_that_hides_no_gross_fault(examiner, model, density):
    case = runtimes.build(f"runtime.onnxruntime/{model}/0")

    def compared(port):
        (run,) = port.run(pictures(case.id))
        return aligner.compare(examiner.reference(case), {name: run.values[name] for name in port.dumped})

    report = compared(with_bfloat16_products(model, density))
    assert (report.verdict, report.precision) == ("aligned", "bfloat16")

    port = with_bfloat16_products(model, density)
    step = list(filter(weighted, port.steps))[3]
    edit_weights(step, np.negative)
    assert [finding.layer for finding in compared(port).findings] == port.first_dumps([step])
