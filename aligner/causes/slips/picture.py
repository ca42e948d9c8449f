"""Slips in reading the model's input."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from aligner.causes.catalogue import Hypothesis, slip
from aligner.causes.inputs import NORMALISED, colour_axis, statistics
from aligner.causes.site import Site
from aligner.causes.slips import arrays
from aligner.causes.slips.tensors import slips_of, strides_of
from aligner.model.node import INPUT
from aligner.trace.tensor import Array


@slip("input.other", (INPUT,), NORMALISED)
def picture(site: Site) -> Iterator[Hypothesis]:
    """Each slip is made on the normalised values, and on the pixels that they came from."""
    x, axis = site.x, colour_axis(site.x)
    if x.dtype.kind != "f":
        return
    mean, std, _ = statistics(x)
    slips = [*slips_of(site, x), *strides_of(site, x)]
    if axis is not None:
        for order in list(itertools.permutations(range(3)))[1:]:
            text = "its colours as " + "".join("RGB"[index] for index in order)
            slips.append(arrays.Slip("order", text, partial(np.take, indices=order, axis=axis), axis))

        for name, shares in (("plain", np.ones(3) / 3), ("weighted", np.array([0.299, 0.587, 0.114]))):
            grey = partial(_grey, np.moveaxis(shares.reshape(3, *(1,) * (x.ndim - 1)), 0, axis), axis)
            slips.append(arrays.Slip("repeat", f"the {name} mean of its colours in each", grey, axis))
        for bits in ((5, 6, 5), (4, 4, 4), (7, 7, 7)):
            steps = np.moveaxis(2.0 ** (8 - np.reshape(bits, (3, *(1,) * (x.ndim - 1)))), 0, axis)
            slips.append(arrays.Slip("digits", f"{list(bits)} bits for its colours", partial(_cut, steps)))

    def as_pixels(one: arrays.Slip, x: Array) -> Array:
        return np.asarray((one.rewrite(x * std + mean) - mean) / std, x.dtype)

    for one in slips:
        hypothesis = partial(
            Hypothesis, port=one.text, reference="as recorded", rare=one.rare, rough=one.rough
        )
        yield hypothesis(site.node.writing(one.rewrite), f"The port reads its input with {one.text}.")
        if one.axis in (None, axis) or one.sort == "drop":
            edit = site.node.writing(partial(as_pixels, one))
            yield hypothesis(edit, f"The port reads its pixels with {one.text}.")


def _grey(shares: Array, axis: int, x: Array) -> Array:
    return np.asarray((x * shares).sum(axis, keepdims=True).repeat(3, axis), x.dtype)


def _cut(steps: Array, x: Array) -> Array:
    return np.asarray(np.rint(255 * x) // steps * steps / 255, x.dtype)
