"""What the export script writes, and how the port indexes it."""

import numpy as np

from ...port.kernels import affine, fold
from ..kind import Made, both, need, ops, unlisted, weighted
from ..memory import full
from ..norm import batch_norm
from ..weights import biased, edit_bias, edit_weights
from ..window import windowed_conv


@unlisted("weights.row_pitch_of_outputs", ops("Gemm"))
def row_pitch_of_outputs(step, rng, port):
    """`w[o * outputs + i]` for `w[o * inputs + i]`."""
    outputs, inputs = step.p.weight.shape
    need(outputs < inputs)
    edit_weights(step, lambda w: w.take(np.arange(outputs)[:, None] * outputs + np.arange(inputs)))


@unlisted("weights.rows_padded_by_exporter", full)
def rows_padded_by_exporter(step, rng, port):
    """Each filter is padded to whole vectors in the file, and read as if packed."""
    gap = -step.p.weight[0].size % 8
    need(gap)
    edit_weights(step, lambda w: np.resize(np.pad(w.reshape(len(w), -1), [(0, 0), (0, gap)]), w.shape))


@unlisted("weights.tap_index_without_pitch", both(windowed_conv, lambda step: min(step.p.kernel) > 1))
def tap_index_without_pitch(step, rng, port):
    """`k[ky + kx]` for `k[ky * width + kx]`."""
    need(len(step.p.kernel) == 2)
    edit_weights(step, lambda w: w.reshape(*w.shape[:2], -1)[..., np.indices(w.shape[2:]).sum(0)])


@unlisted("weights.input_channel_not_indexed", both(windowed_conv, lambda step: step.p.weight.shape[1] > 1))
def input_channel_not_indexed(step, rng, port):
    """Every input channel meets the filter's first plane."""
    edit_weights(step, lambda w: np.broadcast_to(w[:, :1], w.shape))


@unlisted("weights.group_offset_missing", both(ops("Conv"), lambda step: 1 < step.p.groups < step.shape[1]))
def group_offset_missing(step, rng, port):
    """Every group uses the first group's filters."""
    edit_weights(step, lambda w: np.resize(w[: len(w) // step.p.groups], w.shape))


@unlisted("weights.filters_not_interleaved", full)
def filters_not_interleaved(step, rng, port):
    """The kernel expects filters interleaved four at a time, and the exporter leaves them in order."""

    def misread(w):
        blocks, rest = np.split(w, [len(w) // 4 * 4])
        return np.concatenate([blocks.reshape(-1, w[0].size, 4).swapaxes(1, 2).reshape(blocks.shape), rest])

    edit_weights(step, misread)


@unlisted("weights.minus_signs_lost", weighted)
def minus_signs_lost(step, rng, port):
    """The pattern that pulls numbers out of a text file has no `-?`."""
    edit_weights(step, np.abs)


@unlisted("weights.commas_missing_at_line_ends", weighted)
def commas_missing_at_line_ends(step, rng, port):
    """In the header, a line that starts with a minus sign continues the last, and the rest move up."""

    def compiled(w):
        values, index = w.ravel(), np.arange(w.size)
        starts = (index == 0) | (index % 16 > 0) | (values >= 0)
        merged = np.add.reduceat(values, index[starts])
        return np.pad(merged, (0, w.size - merged.size)).reshape(w.shape)

    edit_weights(step, compiled)


@unlisted("bias.points_at_weights", biased)
def points_at_weights(step, rng, port):
    """The bias pointer is not moved past the weights, so it reads their first values."""
    step.p.edits += (lambda weight, bias: (weight, weight.ravel()[: len(bias)]),)


@unlisted("bias.index_within_tile", both(biased, lambda step: step.shape[1] > 8))
def index_within_tile(step, rng, port):
    """`bias[j]` for `bias[tile + j]`, in tiles of eight outputs."""
    edit_bias(step, lambda bias: np.resize(bias[:8], len(bias)))


@unlisted("bias.once_per_scattered_tap", both(ops("ConvTranspose"), biased))
def once_per_scattered_tap(step, rng, port):
    """It is added with each tap that lands on an output."""
    p, bias = step.p, fold(step.p)[1]
    hits = [
        np.convolve(np.arange((n - 1) * stride + 1) % stride == 0, np.ones(kernel))[pad : pad + size]
        for n, stride, kernel, pad, size in zip(
            step.sources[0].shape[2:], p.strides, p.kernel, p.pads[:2], step.shape[2:], strict=True
        )
    ]
    step.after.append(lambda y, run: y + bias[:, None, None] * (np.outer(*hits) - 1))


@unlisted("norm.shift_before_gain", batch_norm)
def shift_before_gain(step, rng, port):
    """`gamma * (normalised + beta)`."""
    step.p.affine = lambda norm, eps: affine(norm._replace(beta=norm.gamma * norm.beta), eps)
    return Made(same_as={"bias": "only the folded bias changes"} if port.network.folded else {})


@unlisted("norm.deviation_stored_for_variance", batch_norm)
def deviation_stored_for_variance(step, rng, port):
    """The exporter takes the root, and the port takes it again."""
    step.p.affine = lambda norm, eps: affine(norm._replace(variance=np.sqrt(norm.variance + eps)), eps)
    return Made(same_as={"scale": "each channel gets another gain"} if port.network.folded else {})
