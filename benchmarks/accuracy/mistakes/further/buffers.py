"""Pointers, pitches and buffers."""

import numpy as np

from ...port.kernels import parameters, per_channel
from ..kind import Made, both, buffered_map, need, ops, right_kernel, spatial, unlisted
from ..layout import CHANNEL_FIRST
from ..memory import full

CHANNEL_LAST = {"channel_last": True}


def _reads_plane(step):
    return step.op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool") and _inner_plane(step)


def _inner_plane(step):
    return len(step.shape) == 4 and spatial(step.sources[0]) and step.inputs != ["input"]


def _read_with_pitches(step, plane, row):
    channel, y, x = np.indices(step.sources[0].shape[1:])
    index = channel * plane + y * row + x
    step.before.append(lambda values, run: values.take(index, mode="clip")[None])


@unlisted("layout.row_pitch_of_output", _reads_plane, style=CHANNEL_FIRST)
def row_pitch_of_output(step, rng, port):
    """The input's rows are taken to be as long as the output's."""
    height, width = step.sources[0].shape[2:]
    need(step.shape[3] != width)
    _read_with_pitches(step, height * width, step.shape[3])
    one_row = step.op != "ConvTranspose" and step.p.kernel[0] == 1 and width == 2 * step.shape[3]
    return Made(same_as={"window": "half the pitch is half the stride"} if one_row else {})


@unlisted("layout.plane_pitch_square", _reads_plane, style=CHANNEL_FIRST)
def plane_pitch_square(step, rng, port):
    """`c * width * width` for `c * height * width`."""
    height, width = step.sources[0].shape[2:]
    need(height != width)
    _read_with_pitches(step, width * width, width)


@unlisted("layout.pixel_pitch_of_output", both(ops("Conv"), _inner_plane), style=CHANNEL_LAST)
def pixel_pitch_of_output(step, rng, port):
    """The input's pixels are taken to hold as many channels as the output's."""
    channels, height, width = step.sources[0].shape[1:]
    need(step.shape[1] < channels)
    channel, y, x = np.indices((channels, height, width))
    step.before.append(lambda values, run: run.flat(values)[None, (y * width + x) * step.shape[1] + channel])


@unlisted("layout.concat_end_to_end", ops("Concat"), style=CHANNEL_LAST)
def concat_end_to_end(step, rng, port):
    """One memcpy for each part, which is right only for channel-first buffers."""
    kernel = right_kernel(step)
    step.kernel = lambda run, *parts: run.shaped(
        np.concatenate([run.flat(part) for part in parts]), kernel(run, *parts)
    )


@unlisted("layout.subpixels_transposed", ops("DepthToSpace"))
def subpixels_transposed(step, rng, port):
    """`dx * 2 + dy` for `dy * 2 + dx`."""
    step.before.append(lambda x, run: x.reshape(-1, 2, 2, x[0, 0].size).swapaxes(1, 2).reshape(x.shape))


@unlisted("layout.gate_indexed_in_other_order", ops("Mul"), style=CHANNEL_FIRST)
def gate_indexed_in_other_order(step, rng, port):
    """`gate[i % channels]` over a channel-first buffer."""
    step.kernel = lambda run, x, gate: x * np.resize(gate, x.shape)


@unlisted("layout.vector_lanes_reversed", buffered_map, style=CHANNEL_FIRST)
def vector_lanes_reversed(step, rng, port):
    """`_mm_set_ps` takes its lanes last first."""
    index = np.arange(step.shape[-1])
    need(index.size >= 4 and all(user.op != "Mean" for user in step.users))
    order = np.where(index < index.size // 4 * 4, index ^ 3, index)
    step.after.append(lambda y, run: y[..., order])


@unlisted("memory.concat_offset_not_advanced", ops("Concat"))
def concat_offset_not_advanced(step, rng, port):
    """Every part is copied to the start."""

    def concat(run, *parts):
        y = np.zeros(step.shape, parts[0].dtype)
        for part in parts:
            y[:, : part.shape[1]] = part
        return y

    step.kernel = concat


@unlisted("memory.dense_in_place", both(ops("Gemm"), lambda s: s.shape[1] <= s.sources[0].shape[1]))
def dense_in_place(step, rng, port):
    """Each output overwrites an input that later outputs still need."""

    def dense(run, x):
        x = x.copy()
        for n, (row, bias) in enumerate(zip(*parameters(step.p, run), strict=True)):
            x[0, n] = row @ x[0] + bias
        return x[:, : step.shape[1]]

    need(step.p.bias is not None)
    step.kernel = dense


@unlisted("memory.scatter_assigns", ops("ConvTranspose"))
def scatter_assigns(step, rng, port):
    """`=` for `+=` where the windows of neighbouring inputs overlap."""

    def scatter(run, x):
        p, (weight, bias) = step.p, parameters(step.p, run)
        y = np.zeros((step.shape[1], *np.multiply(x.shape[2:], p.strides) + p.kernel), x.dtype)
        for tap in reversed(list(np.ndindex(*p.kernel))):
            where = (slice(k, k + n * s, s) for k, n, s in zip(tap, x.shape[2:], p.strides, strict=True))
            y[:, *where] = np.tensordot(weight[:, :, *tap], x[0], (0, 0))
        crop = (slice(pad, pad + n) for pad, n in zip(p.pads[:2], step.shape[2:], strict=True))
        return y[None, :, *crop] + per_channel(bias, x)

    step.kernel = scatter


@unlisted("memory.maximum_not_reset", ops("MaxPool"))
def maximum_not_reset(step, rng, port):
    """The running maximum is seeded once for each row, not for each window."""
    step.after.append(lambda y, run: np.maximum.accumulate(y, -1))


@unlisted("memory.mean_sum_not_reset", both(ops("Mean"), lambda step: spatial(step.sources[0])))
def mean_sum_not_reset(step, rng, port):
    """The sum is divided in place, and the next channel starts from it."""
    count = np.prod(step.sources[0].shape[2:])

    def carry(y, run):
        y = y.copy()
        for channel in range(1, y.shape[1]):
            y[:, channel] += y[:, channel - 1] / count
        return y

    step.after.append(carry)


@unlisted("memory.byte_index_wraps", both(ops("Gemm"), lambda step: step.sources[0].shape[1] > 64))
def byte_index_wraps(step, rng, port):
    """The input's offset in bytes is kept in a `uint8_t`."""
    step.before.append(lambda x, run: np.resize(x[:, :64], x.shape))


@unlisted("memory.one_partial_sum_lost", full, same_as={"window": "some input channels are left out"})
def one_partial_sum_lost(step, rng, port):
    """A loop unrolled by four adds up only three of its accumulators."""
    channels = step.sources[0].shape[1]
    need(channels >= 4)
    step.before.append(lambda x, run: x * per_channel(np.arange(channels) % 4 < 3, x))
