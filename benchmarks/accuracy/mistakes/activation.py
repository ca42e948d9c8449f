"""Pointwise functions and softmax."""

import math

import numpy as np

from ..port.kernels import activation, softmax
from ..port.style import pick
from .kind import Made, activations, mistake, need, ops, signed_max_pool, unlisted, weighted

SHARED = {"everywhere": 0.3, "whole_network": True}


def _instead(function):
    def make(step, rng, port):
        step.kernel = lambda run, x: function(x)

    return make


def _tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


mistake("activation.missing", ops("Activation"))(_instead(lambda x: x))
mistake("activation.relu_for_relu6", activations("Relu6"), **SHARED)(_instead(lambda x: np.maximum(x, 0)))
mistake("activation.relu6_for_relu", activations("Relu"), **SHARED)(_instead(lambda x: x.clip(0, 6)))
mistake("activation.tanh_gelu", activations("Gelu"))(_instead(_tanh_gelu))
mistake("activation.quick_gelu", activations("Gelu"))(_instead(lambda x: x / (1 + np.exp(-1.702 * x))))
unlisted("activation.abs_for_relu", activations("Relu"))(_instead(np.abs))
unlisted("activation.softsign_for_tanh", activations("Tanh"))(_instead(lambda x: x / (1 + np.abs(x))))
unlisted("activation.mish_for_silu", activations("Silu"))(
    _instead(lambda x: x * np.tanh(np.log1p(np.exp(x))))
)
unlisted("activation.floor_for_slope", activations("LeakyRelu"))(_instead(lambda x: np.maximum(x, 0.1)))


@mistake("activation.extra", lambda step: step.stored and (weighted(step) or step.op == "BatchNormalization"))
def extra(step, rng, port):
    need(all(user.op not in ("Activation", "BatchNormalization") for user in step.users))
    step.after.append(lambda y, run: np.maximum(y, 0))
    if any(user.op == "Add" for user in step.users):
        return Made(same_as={"residual": "it is a ReLU before the add, or on the skip"})
    return None


@mistake("activation.leaky_slope", activations("LeakyRelu"), **SHARED)
def leaky_slope(step, rng, port):
    right = step.p.alpha
    step.p.alpha = pick(rng, [0.01, 0.3, 0.125, round(rng.uniform(0.02, 0.08), 3)])
    return Made(step.p.alpha, right)


@mistake("activation.hard_sigmoid_slope", activations("HardSigmoid", "HardSwish"), **SHARED)
def hard_sigmoid_slope(step, rng, port):
    right = step.p.alpha
    step.p.alpha = pick(rng, [0.2, 0.2, 0.25, 0.167])
    return Made(step.p.alpha, right)


@mistake("activation.lookup_table", activations("Sigmoid", "Tanh", "Silu", "Gelu"), everywhere=0.3)
def lookup_table(step, rng, port):
    knots, interpolate = np.linspace(-8, 8, pick(rng, [33, 65, 257])), rng.random() < 0.5

    def look_up(run, x):
        table = activation(step.p, run, knots)
        inside = np.interp(x, knots, table) if interpolate else table[np.searchsorted(knots[1:], x, "right")]
        return np.where(np.abs(x) < 8, inside, activation(step.p, run, x))

    step.kernel = look_up


@mistake("activation.maximum_seeded_with_zero", signed_max_pool)
def maximum_seeded_with_zero(step, rng, port):
    step.after.append(lambda y, run: np.maximum(y, 0))


@mistake("activation.softmax_axis", lambda step: step.op == "Softmax" and len(step.shape) > 2)
def softmax_axis(step, rng, port):
    step.p.axis = pick(rng, [2, 3])


@mistake("activation.softmax_base_2", ops("Softmax"))
def softmax_base_2(step, rng, port):
    step.kernel = lambda run, x: softmax(step.p, run, x * math.log(2))
    if step.inputs[0] not in port.dumped:
        return Made(same_as={"scale": "the scores, which were not dumped, are multiplied by ln 2"})
    return None


@mistake("activation.softmax_overflow", ops("Softmax"), same_as={"precision": "it makes the first NaN"})
def softmax_overflow(step, rng, port):
    need(port.network.name.startswith("sensor"))
    step.kernel = lambda run, x: np.exp(x) / np.exp(x).sum(1, keepdims=True)


@unlisted("activation.sigmoid_sign", activations("Sigmoid"))
def sigmoid_sign(step, rng, port):
    step.kernel = lambda run, x: 1 / (1 + np.exp(x))
    if step.inputs[0] not in port.dumped:
        return Made(same_as={"scale": "its input, which was not dumped, is multiplied by -1"})
    return None


@mistake("activation.log_softmax", ops("Softmax"))
def log_softmax(step, rng, port):
    step.kernel = lambda run, x: np.log(softmax(step.p, run, x) + 1e-30)


@mistake("activation.softmax_not_divided", ops("Softmax"))
def softmax_not_divided(step, rng, port):
    step.kernel = lambda run, x: np.exp(x - x.max(1, keepdims=True))
