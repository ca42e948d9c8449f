"""Slips in a quantised layer's own integers."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from aligner.causes.catalogue import Fitted, Hypothesis, slip
from aligner.causes.integers import requantising, rounding, storing, wrapped
from aligner.causes.site import Site
from aligner.causes.slips import arrays
from aligner.model.integer import Quantised
from aligner.model.node import LINEAR, Rewrite
from aligner.trace.tensor import Array


@slip("quant.multiplier", LINEAR, "Check each channel's multiplier and shift.")
@rounding
def multipliers(site: Site, quant: Quantised) -> Iterator[Hypothesis]:
    def rescaled(rewrite: Rewrite, sums: Array, multiplier: Array) -> Array:
        return quant.rule.requantise(sums, rewrite(multiplier.reshape(-1)).reshape(multiplier.shape))

    def shortened(bits: int, cut: Rewrite, multiplier: Array) -> Array:
        mantissa, exponent = np.frexp(multiplier)
        return np.asarray(np.ldexp(cut(mantissa * 2**bits), exponent - bits))

    count = len(quant.inputs[1].quant.scale) if quant.inputs[1] else 1
    slips = [one for one in arrays.of_indices((count,), ["channel"]) if one.sort != "drop" and not one.rare]
    slips += [
        arrays.Slip("digits", "each rounded to a power of two", lambda m: 2 ** np.rint(np.log2(m))),
        arrays.Slip("digits", "only the shifts", lambda m: 2.0 ** np.frexp(m)[1]),
        *(
            arrays.Slip("digits", f"mantissas cut to {n} bits", partial(shortened, n, np.floor))
            for n in (1, 7, 8)
        ),
    ]
    for one in slips:
        edit = requantising(site.node, partial(rescaled, one.rewrite), separable=False)
        yield Hypothesis(
            edit, f"The port uses the multipliers with {one.text}.", port=one.text, rule=one.text
        )


@slip("quant.type", None, "Use the model's integer types, and narrow only after the last addition.")
@rounding
def types(site: Site, quant: Quantised) -> Iterator[Hypothesis]:
    node, first = site.node, quant.inputs[0]
    edits = {}
    if first and first.dtype in ("int8", "uint8"):
        other, lowest = ("uint8", 0) if first.dtype == "int8" else ("int8", -128)

        def misread(x: Array) -> Array:
            return first.real((first.steps(x) + first.zero - lowest) % 256 + lowest)

        edits[f"reads its input as {other}"] = node.reading(0, misread)
        if node.op == "Conv" and any(site.window.before + site.window.after):
            edits[f"reads its padded input as {other}"] = site.padded_with(np.pad).reading(0, misread)
    for bits in (8, 16):
        limit = 2 ** (bits - 1)
        narrowings: dict[str, Callable[[Array], Array]] = {
            "wraps": partial(wrapped, bits=bits),
            "saturates": partial(np.clip, a_min=-limit, a_max=limit - 1),
        }
        for how, narrow in narrowings.items():
            edits[f"{how} the result to {bits} bits before it adds the zero point"] = storing(node, narrow)
            if quant.weighted and node.has_input(2):
                edits[f"{how} the bias to {bits} bits"] = node.reading(2, narrow)
    for what, edit in edits.items():
        yield Hypothesis(edit, f"The port {what}.", port=what, reference="the model's types", rule=what)


@slip("quant.rounding", None, "Add half of the divisor, once, before shifting.")
@rounding
def roundings(site: Site, quant: Quantised) -> Iterator[Hypothesis]:
    def floored(offset: float, sums: Array, multiplier: Array) -> Array:
        return np.asarray(np.floor(sums * multiplier + offset))

    for offset in (1, 1.5, -0.5):
        message = f"The port adds {offset:g} of a step before it truncates."
        edit = requantising(site.node, partial(floored, offset))
        yield Hypothesis(edit, message, port=offset, reference=0.5, rule=str(offset))


@slip("activation.ceiling", (*LINEAR, "Add"), "Clamp at the integers that stand for the model's limits.")
@rounding
def limits(site: Site, quant: Quantised) -> Iterator[Fitted]:
    zero, (low, high) = quant.output.zero, quant.output.limits

    def clamping(top: float) -> Hypothesis:
        edit = storing(site.node, partial(np.minimum, round(top) - zero))
        return Hypothesis(
            edit, f"The port clamps at the integer {round(top)}.", port=round(top), reference=high
        )

    yield Fitted(clamping, [6.0, 1.0, (low + high) / 2, (low + 3 * high) / 4])


@slip("memory.carried", LINEAR, "Clear the sum for each output.")
@rounding
def sums_carried_over(site: Site, quant: Quantised) -> Iterator[Hypothesis]:
    def carried(rewrite: Rewrite, sums: Array, multiplier: Array) -> Array:
        return quant.rule.requantise(rewrite(sums), multiplier)

    for one in arrays.running(site.y.shape, [None, "channel", "row", "column", None][: site.y.ndim]):
        edit = requantising(site.node, partial(carried, one.rewrite), separable=False)
        yield Hypothesis(edit, f"The port takes its sums with {one.text}.", port=one.text, rule=one.text)
