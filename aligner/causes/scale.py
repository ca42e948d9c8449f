"""A gain that no other family explains."""

from collections.abc import Iterator

from aligner.causes.catalogue import Fitted, Hypothesis, cause
from aligner.causes.integers import requantising
from aligner.causes.site import Site
from aligner.model.node import INPUT, LINEAR


@cause("scale.constant", None, "Look for a factor that is applied twice, or not at all.", fallback=True)
def constant_gain(site: Site) -> Iterator[Fitted]:
    node = site.node

    def on_output(gain: float) -> Hypothesis:
        edit = node.writing(lambda y: y * gain, separable=True)
        if quant := node.quant if node.op in LINEAR and gain > 0 else None:
            edit = requantising(node, lambda sums, multiplier: quant.rule.requantise(sums, gain * multiplier))
        return Hypothesis(edit, f"out = {gain:g} x expected.", port=gain, reference=1.0, rare=True)

    def on_sums(gain: float) -> Hypothesis:
        message = f"The sums are {gain:g} x expected, before the bias is added."
        edit = node.reading(0, lambda x: x * gain)
        return Hypothesis(edit, message, port=gain, reference=1.0, rare=True)

    if node.op not in (INPUT, "Softmax") and (
        node.output == site.segment.target or node.op in ("BatchNormalization", "Add", *LINEAR)
    ):
        yield Fitted(on_output, [1.1])
    if site.linear and node.has_input(2):
        yield Fitted(on_sums, [1.1])
