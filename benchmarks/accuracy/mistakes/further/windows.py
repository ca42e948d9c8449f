"""Index arithmetic and bounds checks in sliding windows."""

import numpy as np

from ...port.convolution import taps
from ...port.kernels import conv_transpose, parameters, per_channel
from ..kind import both, need, ops, spatial, unlisted
from ..padding import padded, padded_conv
from ..window import pools


def _planar(step):
    return len(step.shape) == 4


@unlisted("padding.lower_bound_strict", padded_conv)
def lower_bound_strict(step, rng, port):
    """`i > 0` for `i >= 0`, so the first row and column count as padding."""
    step.before.append(lambda x, run: x * np.indices(x.shape[2:]).all(0))


@unlisted("padding.upper_bound_inclusive", both(padded_conv, _planar))
def upper_bound_inclusive(step, rng, port):
    """`i <= size`, so the trailing border reads the next row and the next plane."""

    def pad(x, widths, run):
        buffer = np.pad(run.flat(x), (0, x.size))
        index = run.shaped(np.arange(x.size), x)
        reach = np.pad(index, [(0, 0), (0, 0), (0, 1), (0, 1)], "reflect", reflect_type="odd")
        return np.pad(buffer[reach], widths)[..., :-1, :-1]

    need(min(step.sources[0].shape[2:]) > 1)
    step.p.pad = pad


@unlisted("padding.height_bounds_columns", both(padded_conv, _planar))
def height_bounds_columns(step, rng, port):
    """The column is tested against the height."""
    height, width = step.sources[0].shape[2:]
    need(height < width)
    step.before.append(lambda x, run: x * (np.arange(width) < height))


@unlisted("padding.axes_swapped", both(padded_conv, lambda s: _planar(s) and s.p.pads[0] != s.p.pads[1]))
def axes_swapped(step, rng, port):
    """The rows get the columns' padding."""
    step.p.pads, step.p.size = step.p.pads[::-1], step.shape[2:]


@unlisted("padding.subtracted_before_stride", both(padded, lambda s: s.op == "Conv" and s.p.strides[0] > 1))
def subtracted_before_stride(step, rng, port):
    """`(o - pad) * stride + k` for `o * stride - pad + k`."""
    step.p.pads, step.p.size = [pad * step.p.strides[0] for pad in step.p.pads], step.shape[2:]


@unlisted("padding.break_for_continue", padded_conv)
def break_for_continue(step, rng, port):
    """A tap outside the input ends the loop, so a window that starts in the border gives only the bias."""
    p = step.p
    axes = zip(np.indices(step.shape[2:]), p.strides, p.pads, strict=False)
    inside = np.all([index * stride >= pad for index, stride, pad in axes], 0)
    step.after.append(lambda y, run: np.where(inside, y, per_channel(parameters(p, run)[1], y)))


@unlisted("padding.pool_window_slid_inside", both(ops("MaxPool"), padded))
def pool_window_slid_inside(step, rng, port):
    """The start is clamped to 0 before the end is worked out from it."""

    def pool(run, x):
        p = step.p
        for axis, size in enumerate(step.shape[2:]):
            starts = np.maximum(np.arange(size) * p.strides[axis] - p.pads[axis], 0)
            x = x.take(starts[:, None] + np.arange(p.kernel[axis]), axis + 2, mode="clip").max(axis + 3)
        return x

    step.kernel = pool


@unlisted("padding.output_padding_leads", both(ops("ConvTranspose"), lambda step: any(step.p.extra)))
def output_padding_leads(step, rng, port):
    """The extra row and column go before the output, and hold only the bias."""

    def shift(y, run):
        moved = np.roll(y, 1, (2, 3))
        return np.where(np.indices(y.shape[2:]).all(0), moved, per_channel(parameters(step.p, run)[1], y))

    step.after.append(shift)


@unlisted("window.stride_on_taps", both(ops("Conv"), lambda s: s.p.strides[0] > 1 and s.p.kernel[0] > 1))
def stride_on_taps(step, rng, port):
    """`o + k * stride` for `o * stride + k`."""
    p = step.p
    p.size, p.strides, p.dilations = step.shape[2:], p.dilations, p.strides


@unlisted("window.pool_stride_is_kernel", both(pools, lambda step: step.p.kernel != step.p.strides))
def pool_stride_is_kernel(step, rng, port):
    """The stride defaults to the window's size, and reads beyond the input are clamped."""
    step.p.size, step.p.strides = step.shape[2:], step.p.kernel
    step.p.pad = lambda x, widths, run: np.pad(x, widths, "edge")


@unlisted("window.pool_diagonal_only", both(ops("MaxPool"), _planar))
def pool_diagonal_only(step, rng, port):
    """`ky` indexes the column as well as the row."""
    step.kernel = lambda run, x: taps(step.p, run, x, -np.inf)[:, :: step.p.kernel[1] + 1].max(1)[None]
    step.p.pad = lambda x, widths, run: np.pad(x, widths, "edge")


@unlisted("window.maximum_by_magnitude", ops("MaxPool"))
def maximum_by_magnitude(step, rng, port):
    """BLAS's `isamax` finds the largest absolute value."""
    need(getattr(step.sources[0].p, "function", None) != "Relu")

    def pool(run, x):
        seen = taps(step.p, run, x)
        return np.take_along_axis(seen, np.abs(seen).argmax(1, keepdims=True), 1).swapaxes(0, 1)

    step.kernel = pool


@unlisted("window.mean_of_first_row", lambda s: s.op == "Mean" and _planar(s) and spatial(s.sources[0]))
def mean_of_first_row(step, rng, port):
    """The row pointer is never advanced."""
    step.before.append(lambda x, run: x[:, :, :1])


@unlisted("window.bilinear_shares_swapped", both(ops("Resize"), lambda step: step.p.mode == "linear"))
def bilinear_shares_swapped(step, rng, port):
    """`a * t + b * (1 - t)`."""

    def resize(run, x):
        for axis in (2, 3):
            source = np.maximum(np.arange(2 * x.shape[axis]) / 2 - 0.25, 0)
            low, share = source.astype(int), (source % 1).reshape(-1, *[1] * (3 - axis))
            x = x.take(low, axis) * share + x.take(low + 1, axis, mode="clip") * (1 - share)
        return x

    step.kernel = resize


@unlisted("window.transposed_by_repeating", ops("ConvTranspose"))
def transposed_by_repeating(step, rng, port):
    """The gather divides by the stride without testing the remainder, so each input counts in four places."""
    step.p.size, step.p.strides = step.shape[2:], [1, 1]
    step.kernel = lambda run, x: conv_transpose(step.p, run, x.repeat(2, 2).repeat(2, 3))
