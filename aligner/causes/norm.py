"""Mistakes in BatchNorm, LayerNorm and their relatives."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from aligner.causes.catalogue import Fitted, Hypothesis, cause
from aligner.causes.site import Site
from aligner.model.node import LINEAR, Node, always
from aligner.model.operators import epsilon, per_channel
from aligner.trace.tensor import Array

_LAYER_NORMS = ("LayerNormalization", "RMSNormalization")
SELF_NORMS = (*_LAYER_NORMS, "InstanceNormalization")
NORMS = ("BatchNormalization", *SELF_NORMS)
_EPSILONS = (1e-3, 1e-5, 0.0, 1e-4, 1e-2, 1e-6, 1e-1)


def normalise(
    node: Node,
    x: Array,
    gain: Array,
    bias: Array | None = None,
    *,
    outside: bool = False,
    lost: int = 0,
    moments: Callable[[Array], tuple[Array, Array]] | None = None,
) -> Array:
    """A norm that takes its statistics from its input; `moments` gives the mean and variance of each row."""
    first = node.attrs.get("axis", -1) % x.ndim if node.op in _LAYER_NORMS else 2
    if node.op not in _LAYER_NORMS:
        gain, bias = per_channel(gain, x), None if bias is None else per_channel(bias, x)
    rows = x.reshape(*x.shape[:first], -1)
    if moments:
        mean, variance = moments(rows)
    else:
        mean = rows.mean(-1, np.float64, keepdims=True) * (node.op != "RMSNormalization")
        variance = np.square(rows - mean).sum(-1, keepdims=True) / (rows.shape[-1] - lost)
    spread = np.sqrt(variance) + epsilon(node) if outside else np.sqrt(variance + epsilon(node))
    return np.asarray(
        ((rows - mean) / spread).reshape(x.shape) * gain + (0 if bias is None else bias), x.dtype
    )


@cause(
    "norm.eps", (*NORMS, "GroupNormalization", "Add"), "Take eps from the model, also when folding BatchNorm."
)
def other_epsilon(site: Site) -> Iterator[Fitted]:
    """Also in a norm that is spelt in a way of its own, as a small number added before a root."""
    node, spelt = site.node, site.node.op == "Add"
    if spelt and not (
        site.is_constant(node.inputs[1])
        and np.size(site.inputs[1]) == 1
        and site.graph.following(node.output, "Sqrt")
    ):
        return
    right = float(f"{site.inputs[1].item():.7g}") if spelt else epsilon(node)

    def using(eps: float) -> Hypothesis:
        edit = node.reading(1, always(np.array(eps, np.float32))) if spelt else node.with_attrs(epsilon=eps)
        message = f"The port uses eps = {eps:g}; the model has {right:g}."
        return Hypothesis(edit, message, port=eps, reference=right, rule="eps")

    yield Fitted(using, [eps for eps in _EPSILONS if eps != right], lowest=0)


@cause("norm.eps_outside", NORMS, "Divide by sqrt(variance + eps).")
def epsilon_outside_the_root(site: Site) -> Iterator[Fitted]:
    node, right = site.node, epsilon(site.node)

    def using(eps: float) -> Hypothesis:
        if node.op == "BatchNormalization":
            edit = node.with_attrs(epsilon=0.0).reading(
                4, lambda v: (np.sqrt(v.astype(np.float64)) + eps) ** 2
            )
        else:
            edit = node.with_attrs(epsilon=eps).computing(partial(normalise, outside=True))
        message = f"The port divides by sqrt(variance) + {eps:g}; the model by sqrt(variance + {right:g})."
        return Hypothesis(edit, message, port=eps, reference=right, rule="eps")

    yield Fitted(using, list(dict.fromkeys([right, 1e-3, 1e-5, 1e-1])), lowest=0)


@cause("norm.fold_axis", LINEAR, "Multiply each output channel's weights by that channel's gain.")
def folded_along_another_axis(site: Site) -> Iterator[Hypothesis]:
    layer = site.linear
    if not layer or not layer.norm:
        return
    shape = layer.weights.shape
    in_axis = 1 - layer.out_axis

    def along_inputs(_: Array) -> Array:
        return np.asarray(layer.weights * layer.spread(np.resize(layer.gain, shape[in_axis]), in_axis))

    def along_memory(_: Array) -> Array:
        return np.asarray(layer.weights * np.resize(layer.gain, shape))

    for rewrite, axis in ((along_inputs, "input channels"), (along_memory, "the fastest axis")):
        message = f"The port folds BatchNorm's gain along {axis} of the weights."
        yield Hypothesis(
            layer.with_folded(rewrite), message, port=axis, reference="output channels", rule=axis, rare=True
        )


@cause("norm.batch_statistics", ("BatchNormalization",), "Use the stored running mean and variance.")
def batch_statistics(site: Site) -> Iterator[Hypothesis]:
    """As in training mode."""

    def kernel(lost: int, node: Node, x: Array, gain: Array, bias: Array, *_: Array) -> Array:
        merged = x.swapaxes(0, 1)[None]
        return np.asarray(normalise(node, merged, gain, bias, lost=lost)[0].swapaxes(0, 1))

    message = "The port normalises by the statistics of its input, as in training mode."
    for lost in (0, 1):
        edit = site.node.computing(partial(kernel, lost), separable=True)
        yield Hypothesis(edit, message, port="batch", reference="running", rule=f"N-{lost}", rare=bool(lost))


@cause("norm.missing", NORMS, "Apply the norm, or fold it into the weights and the bias.")
def missing(site: Site) -> Iterator[Hypothesis]:
    edit = site.node.becoming("Identity")
    yield Hypothesis(edit, "The port leaves out the norm.", port="none", reference=site.node.op, rule="none")


@cause("norm.unbiased", SELF_NORMS, "Divide the sum of squares by N.")
def variance_over_one_less(site: Site) -> Iterator[Hypothesis]:
    edit = site.node.computing(partial(normalise, lost=1))
    yield Hypothesis(
        edit, "The port divides the variance by N - 1.", port="N - 1", reference="N", rule="N - 1"
    )


@cause("norm.kind", _LAYER_NORMS, "LayerNorm subtracts the mean; RMSNorm does not.")
def layer_norm_for_rms_norm(site: Site) -> Iterator[Hypothesis]:
    names = {"LayerNormalization": "LayerNorm", "RMSNormalization": "RMSNorm"}
    (other,) = set(names) - {site.node.op}
    edit = site.node.computing(lambda node, *inputs: normalise(replace(node, op=other), *inputs))
    port, reference = names[other], names[site.node.op]
    yield Hypothesis(
        edit, f"The port computes {port} for {reference}.", port=port, reference=reference, rule=port
    )


@cause("norm.gain", NORMS, "Check whether the checkpoint stores the gain, or the gain less one.")
def gain_off_by_one(site: Site) -> Iterator[Hypothesis]:
    for step, port in ((-1, "w - 1"), (1, "w + 1")):
        edit = site.node.reading(1, always(site.inputs[1] + step))
        message = f"The port's gain is {port}, where the model's is w."
        yield Hypothesis(
            edit, message, port=port, reference="w", rule=port, rare=site.node.op not in _LAYER_NORMS
        )
