"""Mistakes in a layer's bias, folded or not."""

from collections.abc import Iterator

import numpy as np

from aligner.causes.attention import in_thirds
from aligner.causes.catalogue import Hypothesis, cause
from aligner.causes.site import Site
from aligner.model.node import LINEAR, Rewrite, always

_BIASED = (*LINEAR, "BatchNormalization", "Add", "LayerNormalization", "InstanceNormalization")


def _rewritten(
    site: Site, rewrite: Rewrite, message: str, port: str, rare: bool = True
) -> Iterator[Hypothesis]:
    """The node's own bias, and that of the whole layer once BatchNorm is folded."""
    node = site.node
    index = int(not site.is_constant(node.inputs[0])) if node.op == "Add" else 2
    edits = {}
    if site.graph.attends and site.graph.softmax_after(node.output) and site.y.ndim > 2:
        return  # it adds a mask
    if site.linear and site.linear.norm:
        edits["folded"] = site.linear.with_folded(bias=rewrite)
    if node.has_input(index) and site.is_constant(node.inputs[index]) and np.size(site.inputs[index]) > 1:
        edits[node.op] = [node.reading(index, rewrite)]
        if site.graph.attends and site.inputs[index].size % 3 == 0 and site.feeds_attention:
            edits |= {"QKV"[part]: [node.reading(index, in_thirds(rewrite, [part]))] for part in range(3)}
    for rule, edit in edits.items():
        rules = [rule, "folded"] if site.linear and not site.linear.norm else [rule]
        yield Hypothesis(edit, message, port=port, reference="added once", rule=rules, rare=rare)


@cause("bias.missing", _BIASED, "Add the bias. After folding BatchNorm, every convolution has one.")
def missing(site: Site) -> Iterator[Hypothesis]:
    return _rewritten(site, np.zeros_like, "The port leaves out the bias.", "missing", rare=False)


@cause("bias.doubled", _BIASED, "Add the bias once: as the sum's first value or after it, not both.")
def doubled(site: Site) -> Iterator[Hypothesis]:
    return _rewritten(site, lambda bias: 2 * bias, "The port adds the bias twice.", "added twice")


@cause("bias.first", _BIASED, "Index the bias by the output channel.")
def first_everywhere(site: Site) -> Iterator[Hypothesis]:
    message = "The port adds bias[0] to every channel."
    return _rewritten(site, lambda bias: np.full_like(bias, bias.flat[0]), message, "bias[0]")


@cause("bias.unscaled", LINEAR, "Fold the bias as beta + (bias - mean) * gamma / sqrt(variance + eps).")
def unscaled(site: Site) -> Iterator[Hypothesis]:
    """A term of the folded bias misses BatchNorm's gain."""
    layer = site.linear
    if not layer or not layer.norm:
        return
    beta, mean = layer.input(layer.norm, 2), layer.input(layer.norm, 3)
    formulas = {"beta + bias - mean": beta + layer.own_bias - mean}
    if layer.own_bias.any():
        formulas["beta + bias - mean * gain"] = beta + layer.own_bias - mean * layer.gain
        formulas["bias"] = layer.own_bias
    for formula, bias in formulas.items():
        yield Hypothesis(
            layer.with_folded(bias=always(bias)),
            f"The port folds BatchNorm into the weights, but takes {formula} for the bias.",
            port=formula,
            reference="beta + (bias - mean) * gain",
            rule=formula,
            rare=True,
        )
