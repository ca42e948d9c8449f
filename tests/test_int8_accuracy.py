"""A seeded slice of the integer cases of the fault-injection suite, and checks of their port."""

import numpy as np
import pytest

from benchmarks.accuracy import suite, tables
from benchmarks.accuracy.int8 import fixed, runtimes, zoo
from benchmarks.accuracy.int8.mistakes import KINDS
from benchmarks.accuracy.int8.port import Port, Style
from benchmarks.accuracy.int8.rounding import RULES, half_up
from benchmarks.accuracy.score import Examiner

QUANT = [f"int8.{name}" for name, kind in KINDS.items() if kind.family == "quant" and kind.listed]


def test_the_rounding_rules_differ_where_they_should():
    sums = np.array([-6, 5, 10])  # a quarter of each is -1.5, 1.25 and 2.5
    rounded = {name: rule(sums, np.float64(0.25)).tolist() for name, rule in RULES.items()}
    assert rounded == {
        "twice_away": [-2, 2, 3],
        "twice_up": [-1, 2, 3],
        "once": [-1, 1, 3],
        "in_float32": [-2, 1, 2],
    }


@pytest.mark.parametrize(
    ("runtime", "model", "rule"),
    [
        ("tflite-micro", "separable.tflite", "twice_away"),
        ("tflite-micro", "resnet8.tflite", "twice_away"),
        ("litert-optimised", "vww.tflite", "twice_up"),
        ("onnxruntime", "stacked.qoperator", "in_float32"),
    ],
)
def test_the_healthy_port_equals_a_real_runtime_bit_for_bit(runtime, model, rule, request):
    run, package = runtimes.RUNTIMES[runtime]
    pytest.importorskip(package, reason=f"needs {runtime}")
    if model.partition(".")[0] in zoo.PUBLIC:
        request.getfixturevalue("shared")
    _, x = zoo.sample(model, 1)
    values = Port(zoo.network(model), Style(rule)).run(zoo.planar(model, x))
    for name, expected in run(model, x).items():
        np.testing.assert_array_equal(values[name], zoo.planar(model, expected), name)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.25), (16, 0.001)])
def test_the_fixed_point_port_follows_the_float_model(bits, limit):
    network, (_, x) = fixed.network("stacked.float", bits), zoo.sample("stacked.float", 1)
    integers = np.rint(x / network.layers[0].format.scale).astype(int)
    values = Port(network, Style(), rule=half_up).run(integers)
    for name, expected in fixed.float_run("stacked.float")(x).items():
        real = values[name] * network.by_name[name].format.scale
        assert np.linalg.norm(real - expected) <= limit * np.linalg.norm(expected), name


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One case of every listed `quant` kind, and 12 correct ports."""
    examiner = Examiner(tmp_path_factory.mktemp("references"), budget=1.5)
    cases = suite.cases(quick=True, scale=0.2, kinds=["int8.healthy", *QUANT], models=["*.q*"])
    return [
        examiner.examine(case, case.write(tmp_path_factory.mktemp("case") / "out"), ["align"])[0]
        for case in cases
    ]


def test_every_quant_mistake_can_be_made_in_the_small_networks(outcomes):
    assert {outcome.kind for outcome in outcomes} >= set(QUANT)


@pytest.mark.parametrize(
    ("group", "question", "least"),
    [("healthy", "passed", 1), ("listed", "located", 0.93), ("listed", "named", 0.88)],
)
def test_the_slice_keeps_its_share_right(outcomes, group, question, least):
    """A slice is too small to measure the full suite's targets, so these only catch a step backwards."""
    among = [outcome for outcome in outcomes if outcome.group == group]
    right, asked = tables.share(among, "align", question)
    misses = [tables.miss(o) for o in among if getattr(o.marks["align"], question) is False]
    assert asked >= 10
    assert right >= least * asked, "\n".join(misses)


def test_no_wrong_integer_cause_is_called_proved(outcomes):
    assert [tables.miss(o) for o in outcomes if o.marks["align"].wrongly_proved] == []


def test_a_second_mistake_that_only_stands_in_for_the_rounding_is_not_proved(tmp_path):
    case = suite.build("int8.activation.leaky_slope/separable.qdq/40000")
    outcome, reports = Examiner(tmp_path, budget=10).examine(case, case.write(tmp_path / "out"), ["align"])
    assert reports["align"].verdict == "diverged"
    assert outcome.marks["align"].wrongly_proved == []
