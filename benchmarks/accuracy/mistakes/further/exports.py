"""Constants that are spoilt on their way from the checkpoint to the port."""

import ml_dtypes
import numpy as np

from ...port.kernels import affine, parameters, per_channel
from ..kind import Made, both, need, ops, unlisted, weighted
from ..memory import full
from ..norm import batch_norm
from ..precision import FLOAT32
from ..weights import biased, edit_bias, edit_weights


def _weights(name, change, where=weighted, **facts):
    unlisted(name, where, **facts)(lambda step, rng, port: edit_weights(step, change))


def _bias(name, change):
    unlisted(name, biased)(lambda step, rng, port: edit_bias(step, change))


def _norm(name, change, *folded):
    """On a `folded` reference these families are right too."""

    def make(step, rng, port):
        step.p.affine = lambda norm, eps: affine(norm._replace(**change(norm)), eps)
        return Made(same_as=dict.fromkeys(folded * port.network.folded, "no norm is left in the reference"))

    unlisted(name, batch_norm)(make)


def _exponent_lost(w):
    """`%g` prints small values with an exponent, which the reader drops."""
    small = (w != 0) & (np.abs(w) < 1e-3)
    return np.where(small, w / 10 ** np.floor(np.log10(np.abs(w) + 1e-30)), w)


def _in_bytes(w):
    step = np.abs(w).max() / 127
    return np.rint(w / step) * step


_weights("weights.half_read_as_bfloat", lambda w: np.float16(w).view(ml_dtypes.bfloat16).astype(w.dtype))
_weights(
    "weights.doubles_read_as_floats", lambda w: np.resize(np.float64(w).ravel().view("f4")[1::2], w.shape)
)
_weights("weights.exponent_lost", _exponent_lost)
_weights("weights.pruning_mask_kept", lambda w: w * (np.abs(w) > np.quantile(np.abs(w), 0.3)))
_weights("weights.older_checkpoint", lambda w: w * np.random.default_rng(0).normal(1, 0.1, w.shape))
_weights("weights.shuffled_by_name", lambda w: w[sorted(range(len(w)), key=str)], full)
_weights(
    "weights.last_filter_missing",
    lambda w: np.concatenate([w[:-1], 0 * w[:1]]),
    full,
    same_as={"memory": "a loop that stops one filter short gives the same"},
)
_weights("weights.every_other_read", lambda w: w.take(np.arange(w.size) * 2, mode="wrap").reshape(w.shape))
_weights("weights.clipped_to_q_range", lambda w: w.clip(*np.quantile(w, [0.03, 0.97])))
_weights("precision.weights_in_bytes", _in_bytes, style=FLOAT32, same_as={"weights": "they are others"})

_bias("bias.reversed", lambda bias: bias[::-1])
_bias("bias.cast_to_integer", np.trunc)
_bias("bias.half_loaded", lambda bias: bias * (np.arange(len(bias)) < len(bias) // 2))
_bias("bias.of_another_layer", lambda bias: np.random.default_rng(0).normal(0, bias.std(), bias.shape))
_bias("bias.every_other_read", lambda bias: bias.take(np.arange(len(bias)) * 2, mode="wrap"))

_norm("norm.mean_added", lambda norm: {"mean": -norm.mean}, "bias")
_norm("norm.gamma_missing", lambda norm: {"gamma": 1 + 0 * norm.gamma}, "scale")
_norm("norm.variance_of_next_channel", lambda norm: {"variance": np.roll(norm.variance, -1)}, "scale")
_norm("norm.fresh_statistics", lambda norm: {"mean": 0 * norm.mean, "variance": 1 + 0 * norm.mean}, "scale")
_norm("norm.variance_floored", lambda norm: {"variance": np.maximum(norm.variance, 0.1)}, "scale")
_norm("norm.mean_squared_added", lambda norm: {"variance": norm.variance + norm.mean**2}, "scale")


@unlisted("weights.bias_ends_each_row", both(full, biased))
def bias_ends_each_row(step, rng, port):
    """The file has each filter's bias after it, and is read as plain filters."""
    step.p.edits += (lambda w, b: (np.resize(np.column_stack([w.reshape(len(w), -1), b]), w.shape), b),)


@unlisted("bias.after_activation", both(biased, lambda step: [u.op for u in step.users] == ["Activation"]))
def bias_after_activation(step, rng, port):
    need(not step.stored)

    def bias(y, run):
        return per_channel(parameters(step.p, run)[1], y)

    step.after.append(lambda y, run: y - bias(y, run))
    step.users[0].after.append(lambda y, run: y + bias(y, run))
    return Made(same_as={"activation": "it is applied too early"})


@unlisted("bias.multiplied", both(ops("Conv", "Gemm"), biased), same_as={"scale": "each channel has a gain"})
def bias_multiplied(step, rng, port):
    """`*=` for `+=`."""
    step.p.edits += (lambda w, b: (w * b.reshape(-1, *[1] * (w.ndim - 1)), 0 * b),)
