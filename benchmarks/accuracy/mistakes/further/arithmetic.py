"""Wrong formulas, from the pixels to the softmax."""

import numpy as np

from ...models.pictures import MEAN, STD
from ...port.kernels import erf, softmax
from ..activation import _instead
from ..inputs import _pixels, _preprocessing
from ..kind import Made, activations, both, need, ops, spatial, unlisted
from ..precision import FLOAT32


def _rgba_read_as_rgb(pixels):
    """The decoder gives four bytes a pixel, and the port steps by three."""
    return np.resize(np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=255), pixels.shape)


_pixels("input.rgba_read_as_rgb", _rgba_read_as_rgb, unlisted)
_pixels("input.video_range", lambda pixels: np.rint(16 + pixels * (219 / 255)), unlisted)
_preprocessing("input.mean_after_division", lambda rng: {"mean": tuple(np.multiply(MEAN, STD))}, unlisted)

unlisted("activation.elu_without_minus_one", activations("Elu"))(
    _instead(lambda x: np.where(x < 0, np.exp(x), x))
)
unlisted("activation.gelu_without_root_two", activations("Gelu"))(_instead(lambda x: 0.5 * x * (1 + erf(x))))
unlisted("activation.hard_swish_unbounded", activations("HardSwish"))(
    _instead(lambda x: x * np.maximum(x + 3, 0) / 6)
)


@unlisted("activation.first_slope_everywhere", activations("PRelu"))
def first_slope_everywhere(step, rng, port):
    step.p.alpha = step.p.alpha.flat[0]


@unlisted("activation.softmax_running_sum", ops("Softmax"))
def softmax_running_sum(step, rng, port):
    """Each power is divided in the loop that is still adding them up."""

    def kernel(run, x):
        shares = softmax(step.p, run, x)
        return shares / shares.cumsum(step.p.axis)

    step.kernel = kernel


@unlisted("norm.moments_over_all_channels", both(ops("Normalize"), spatial))
def moments_over_all_channels(step, rng, port):
    """InstanceNorm takes one mean and one variance for the whole tensor."""
    step.p.moments = lambda rows: (rows.mean()[None], rows.var()[None])


@unlisted("scale.dropout_at_inference", ops("Gemm"))
def dropout_at_inference(step, rng, port):
    """The input is multiplied by the keep probability, which training has already allowed for."""
    step.before.append(lambda x, run: 0.8 * x)


@unlisted("scale.gate_applied_twice", ops("Mul"))
def gate_applied_twice(step, rng, port):
    """The gate's kernel scales the map in place, and the caller multiplies again."""
    step.kernel = lambda run, x, gate: x * gate * gate


@unlisted("residual.gate_adds_its_input", ops("Mul"), same_as={"scale": "each channel's gain is 1 higher"})
def gate_adds_its_input(step, rng, port):
    """`x += x * gate` for `x *= gate`."""
    step.kernel = lambda run, x, gate: x + x * gate


@unlisted("residual.first_plane_only", both(ops("Add"), spatial))
def first_plane_only(step, rng, port):
    """The add in place is given `height * width` as its count."""

    def add(run, branch, skip):
        buffer, count = run.flat(branch), branch[0, 0].size
        buffer[:count] += run.flat(skip)[:count]
        return run.shaped(buffer, branch)

    step.kernel = add
    return Made(same_as={"memory": "the loop stops short"})


@unlisted("residual.skip_saved_before_activation", ops("Add"))
def skip_saved_before_activation(step, rng, port):
    """The skip is copied one call too early."""
    skip = step.sources[1]
    need(skip.op == "Activation" and skip.sources[0].stored)
    step.kernel = lambda run, branch, _: branch + run.values[skip.inputs[0]]


@unlisted("precision.integer_sum", ops("Mean"), style=FLOAT32)
def integer_sum(step, rng, port):
    """`std::accumulate` is seeded with `0`, so every partial sum is cut to an integer."""

    def mean(run, x):
        columns, total = x.reshape(x.shape[1], -1).T, 0
        for column in columns:
            total = np.trunc(total + column)
        return (total / len(columns)).reshape(step.shape)

    step.kernel = mean
