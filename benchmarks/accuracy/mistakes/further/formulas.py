"""Activations, norms, pools and joins that are nearly, or not at all, the model's."""

import numpy as np

from ...port.convolution import interior, taps
from ..activation import _instead
from ..kind import activations, both, need, ops, right_kernel, spatial, unlisted
from ..padding import padded_conv
from ..window import GAIN


def _kernel(name, where, kernel, **facts):
    def make(step, rng, port):
        step.kernel = lambda run, *inputs: kernel(step.p, run, *inputs)

    unlisted(name, where, **facts)(make)


def _planar(step):
    return len(step.shape) == 4 and spatial(step.sources[0])


def _running_average(p, run, x):
    """`mean = (mean + x) / 2`."""
    count = x[0, 0].size
    return (x.reshape(*x.shape[:2], -1) @ 0.5 ** np.arange(count, 0, -1))[..., None, None]


def _compared_with_the_last(p, run, x):
    """Each tap is held against the one before it, not against the maximum so far."""
    seen = taps(p, run, x, 0.0)
    best = seen[:, 0]
    for tap in range(1, seen.shape[1]):
        best = np.where(seen[:, tap] > seen[:, tap - 1], seen[:, tap], best)
    return best[None]


def _spread_with_zeros(p, run, x):
    return np.kron(x, np.array([[1, 0], [0, 0]], x.dtype))


unlisted("activation.step_for_relu", activations("Relu"))(_instead(lambda x: 1.0 * (x > 0)))
unlisted("activation.minimum_for_relu", activations("Relu"))(_instead(lambda x: np.minimum(x, 0)))
unlisted("activation.integer_maximum", activations("Relu"), same_as={"precision": "whole numbers"})(
    _instead(lambda x: np.maximum(np.trunc(x), 0))
)
unlisted("activation.gate_alone", activations("Silu", "HardSwish"))(_instead(lambda x: 1 / (1 + np.exp(-x))))
unlisted("activation.rational_tanh", activations("Tanh"))(
    _instead(lambda x: x * (27 + x**2) / (27 + 9 * x**2))
)
unlisted("activation.slope_on_both_sides", activations("LeakyRelu"), same_as={"scale": "a plain gain"})(
    _instead(lambda x: 0.1 * x)
)

_kernel("residual.averaged", ops("Add"), lambda p, run, a, b: (a + b) / 2, same_as={"scale": "a gain of 0.5"})
_kernel("residual.branch_scaled", ops("Add"), lambda p, run, a, b: 0.8 * a + b, same_as={"scale": "a gain"})
_kernel("residual.skip_channel_stuck", both(ops("Add"), spatial), lambda p, run, a, b: a + b[:, :1])
_kernel("residual.skip_one_late", ops("Add"), lambda p, run, a, b: a + run.shaped(np.roll(run.flat(b), 1), b))
_kernel(
    "residual.skip_in_other_order",
    ops("Add"),
    lambda p, run, a, b: a + np.moveaxis(b, 1, -1).reshape(a.shape),
    same_as={"layout": "the skip lies in another order"},
)
_kernel("scale.gate_left_out", ops("Mul"), lambda p, run, x, gate: x)
_kernel("scale.one_gate_for_all", ops("Mul"), lambda p, run, x, gate: x * gate.mean())

_kernel("window.running_average", both(ops("Mean"), _planar), _running_average)
_kernel("window.compared_with_the_last", ops("MaxPool"), _compared_with_the_last)
_kernel("window.median_pool", ops("AveragePool"), lambda p, run, x: np.median(taps(p, run, x), 1)[None])
_kernel("window.upsampled_with_zeros", ops("Resize"), _spread_with_zeros)
_kernel(
    "layout.upsampled_by_tiling",
    ops("Resize"),
    lambda p, run, x: np.tile(x, (2, 2)),
    same_as={"window": "another rule for the source"},
)


@unlisted("window.mean_skips_border", both(ops("Mean"), _planar))
def mean_skips_border(step, rng, port):
    need(min(step.sources[0].shape[2:]) > 2)
    step.before.append(lambda x, run: x[:, :, 1:-1, 1:-1])


@unlisted("window.mean_one_short", both(ops("Mean"), _planar), same_as=GAIN | {"memory": "a short loop"})
def mean_one_short(step, rng, port):
    step.before.append(lambda x, run: x * (np.arange(x[0, 0].size) > 0).reshape(x.shape[2:]))


@unlisted("window.dilated_in_one_axis", both(ops("Conv"), lambda s: _planar(s) and min(s.p.dilations) > 1))
def dilated_in_one_axis(step, rng, port):
    step.p.size, step.p.dilations = step.shape[2:], [step.p.dilations[0], 1]


@unlisted("window.kernel_row_not_advanced", both(ops("Conv"), lambda s: _planar(s) and s.p.kernel[0] > 1))
def kernel_row_not_advanced(step, rng, port):
    """Every row of the kernel meets the window's first row."""
    step.p.size, step.p.dilations = step.shape[2:], [0, step.p.dilations[1]]


@unlisted("norm.mean_absolute_deviation", ops("Normalize"))
def mean_absolute_deviation(step, rng, port):
    step.p.moments = lambda rows: (rows.mean(1), np.abs(rows - rows.mean(1, keepdims=True)).mean(1) ** 2)


@unlisted("norm.sum_not_divided", ops("Normalize"), same_as={"scale": "a gain on the normalised values"})
def sum_not_divided(step, rng, port):
    step.p.moments = lambda rows: (rows.mean(1), rows.var(1) * rows.shape[1])


@unlisted("padding.channel_mean", padded_conv)
def padded_with_the_mean(step, rng, port):
    step.p.pad = lambda x, widths, run: np.pad(x, widths, "mean")


@unlisted("padding.corners_not_cleared", both(padded_conv, _planar), same_as={"memory": "stale values"})
def corners_not_cleared(step, rng, port):
    def pad(x, widths, run):
        out = np.pad(x, widths)
        out[..., :: out.shape[-2] - 1, :: out.shape[-1] - 1] += 3 * x.std()
        return out

    need(min(step.p.pads) > 0)
    step.p.pad = pad


@unlisted("padding.renormalised", padded_conv)
def renormalised(step, rng, port):
    """A window at the border is scaled up for the taps that it lacks."""
    kernel = right_kernel(step)
    step.kernel = lambda run, x: (
        kernel(run, x) / np.maximum(taps(step.p, run, np.ones_like(x[:, :1])).mean(1), 0.1)
    )


@unlisted("padding.copied_to_the_corner", both(padded_conv, _planar))
def copied_to_the_corner(step, rng, port):
    """The rows are copied into the padded buffer without the leading columns."""

    def pad(x, widths, run):
        out = np.zeros_like(np.pad(x, widths))
        out[interior(x, [*widths[:3], (0, 0)])] = x
        return out

    step.p.pad = pad
