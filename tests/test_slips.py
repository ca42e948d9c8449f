"""Mistakes that the catalogue lacks: generic slips, and the fits that look for right values elsewhere."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aligner
from aligner.causes.slips import arrays
from tests import tiny
from tests.tiny import named, port


def rows_of(length):
    return lambda w: w.reshape(-1)[np.arange(len(w))[:, None] * length + np.arange(w[0].size)].reshape(
        w.shape
    )


@pytest.mark.parametrize("taps", [None, tiny.BLOCKS])
@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        ({"weights": {"a": lambda w: w[::-1]}}, "weights.values", "output channels in reverse order"),
        ({"weights": {"a": lambda w: w.round(2)}}, "weights.values", "rounded to 2 decimals"),
        (
            {"weights": {"a": rows_of(9)}},
            "weights.values",
            "a step of 9 from output channel to output channel",
        ),
        ({"after": {"a": lambda y: y[:, :, ::-1]}}, "layout.permuted", "its rows in reverse order"),
        ({"after": {"a": lambda y: y.cumsum(1)}}, "memory.carried", "runs on from channel to channel"),
    ],
)
def test_a_slip_is_reproduced_exactly_and_is_only_likely(tiny_ref, mistake, cause, words, taps):
    (finding,) = aligner.compare(tiny_ref, port(**mistake, taps=taps), budget=20).findings
    assert (finding.cause, finding.confidence) == (cause, "likely")
    assert words in finding.message and finding.error_after < finding.tolerance


def test_a_listed_mistake_is_proved_although_a_slip_gives_the_same(tiny_ref):
    report = aligner.compare(tiny_ref, port(weights={"a": lambda w: w[:, :, ::-1]}))
    assert named(report) == [("a", "weights.flipped", "proved")]


def test_a_slip_can_be_accepted(tiny_ref):
    dumps = port(weights={"a": lambda w: w.round(3)})
    assert aligner.compare(tiny_ref, dumps, accept="weights.values@a").verdict == "aligned"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w[[3, 0, 0, 5, 7, 1, 2, 4]], "0 those of 3, 1 those of 0"),
        (
            lambda w: w.reshape(8, 8, 9)[..., [4, 0, 1, 8, 2, 2, 7, 3, 5]].reshape(w.shape),
            "[4, 0, 1, 8, 2, 2, 7, 3, 5]",
        ),
    ],
)
def test_any_shuffle_of_filters_or_taps_is_read_off(tiny_ref, change, words):
    (finding,) = aligner.compare(tiny_ref, port(weights={"b": change}), budget=10).findings
    assert finding.cause == "weights.values" and words in finding.message


def test_an_input_that_was_overwritten_after_its_dump_is_found(tiny_ref):
    dumps = port()
    changed = port(after={"a": lambda y: np.where(np.arange(y.size).reshape(y.shape) < 3, 5, y)})
    report = aligner.compare(tiny_ref, changed | {"a": dumps["a"]}, budget=10)
    assert named(report) == [("b.bn", "memory.overrun", "likely")]
    assert "first 4 places of this layer's input" in report.findings[0].message


def test_a_picture_with_another_gamma_is_blamed_on_the_input_that_was_not_dumped(tiny_ref):
    x = tiny.picture()
    report = aligner.compare(tiny_ref, port(np.sign(x) * np.abs(x) ** 1.2, taps=tiny.BLOCKS), budget=10)
    assert named(report) == [("stem", "input.other", "likely")]
    assert "levels bent" in report.findings[0].message


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.booleans())
def test_slips_keep_the_shape_and_leave_the_array_alone(shape, written):
    x = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    x.flags.writeable = False
    nouns, order = ["place"] * x.ndim, np.roll(range(x.ndim), 1).tolist()
    for slip in (
        *arrays.of_indices(x.shape, nouns, (5,)),
        *arrays.of_strides(x.shape, nouns, order, (5,), written),
    ):
        y = slip.rewrite(x)
        assert y.shape == x.shape and not np.array_equal(x, y), slip.text
        assert np.isin(y, [0, *x.flat]).all()
        assert slip.sort != "order" or np.array_equal(np.sort(y, None), x.ravel()), slip.text


def noisy(w):
    return w * np.random.default_rng(0).normal(1, 0.3, w.shape).astype(w.dtype)


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (noisy, "weights.values", "Windows that are alike"),  # 48 outputs of a filter with 72 weights
        (lambda w: w.clip(-0.12, 0.15), "weights.values", "a function of the model's"),
        (tiny.in_bytes, "precision.quantised_weights", "8 bits, with one scale for each tensor"),
    ],
)
def test_other_weights_are_named_from_fewer_outputs_than_a_filter_has_weights(tiny_ref, change, cause, words):
    (finding,) = aligner.compare(tiny_ref, port(weights={"down": change}), budget=10).findings
    assert (finding.layer, finding.cause, finding.confidence) == ("down", cause, "likely")
    assert words in finding.message


def test_scattered_values_that_an_earlier_tensor_left_are_recognised(tiny_ref):
    stem = port()["stem"]
    unwritten = np.random.default_rng(0).random(stem.shape) < 0.3
    dumps = port(after={"b.bn": lambda y: np.where(unwritten, stem, y)})
    (finding,) = aligner.compare(tiny_ref, dumps, budget=10).findings
    assert finding.cause == "memory.unwritten" and "still hold stem" in finding.message


def test_a_right_branch_with_something_else_added_is_a_wrong_shortcut(tiny_ref):
    dumps = port()
    other = np.random.default_rng(0).permuted(dumps["stem"], axis=3)
    dumps = port(after={"block": lambda _: np.maximum(dumps["b.bn"] + other, 0)})
    assert named(aligner.compare(tiny_ref, dumps, budget=10)) == [("block", "residual.source", "likely")]
