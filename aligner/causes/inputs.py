"""Mistakes in preparing the model's input."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from aligner.causes.catalogue import Fitted, Hypothesis, cause
from aligner.causes.geometry import shifted
from aligner.causes.site import Site
from aligner.model.node import INPUT, always
from aligner.trace.tensor import Array

_IMAGENET = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
NORMALISED = "Prepare the input as the reference did, or read the raw input file that `align record` wrote."


def colour_axis(x: Array) -> int | None:
    return next((axis for axis in (1, x.ndim - 1, 0) if x.ndim > 2 and x.shape[axis] == 3), None)


def statistics(x: Array) -> tuple[Array, Array, str]:
    """The usual normalisation that would have made these values from pixels of 0 to 1."""
    axis = colour_axis(x)
    low, high = float(x.min()), float(x.max())
    shape = [3 if index == axis else 1 for index in range(x.ndim)]
    if low >= 0:
        return np.zeros(1, np.float32), np.full(1, 1 / 255 if high > 1.5 else 1, np.float32), "pixels"
    if axis is None or (low >= -1 and high <= 1):
        return np.full(1, 0.5, np.float32), np.full(1, 0.5, np.float32), "-1 to 1"
    return _IMAGENET[0].reshape(shape), _IMAGENET[1].reshape(shape), "ImageNet's mean and std"


@cause("input.channels", (INPUT,), "Swap red and blue when reading the image.")
def rgb_for_bgr(site: Site) -> Iterator[Hypothesis]:
    axis = colour_axis(site.x)
    if axis is not None:
        mean, std, _ = statistics(site.x)
        hypothesis = partial(
            Hypothesis, message="The port has red and blue swapped.", port="BGR", reference="RGB"
        )
        yield hypothesis(site.node.writing(partial(np.flip, axis=axis)))
        if mean.size > 1:
            yield hypothesis(site.node.writing(lambda x: (np.flip(x * std + mean, axis) - mean) / std))


@cause("input.normalisation", (INPUT,), NORMALISED)
def usual_slips(site: Site) -> Iterator[Hypothesis]:
    """A step of (pixel / 255 - mean) / std is left out, swapped, reversed or inverted."""
    if site.x.dtype.kind != "f":
        return
    mean, std, right = statistics(site.x)
    pixels = site.x * std + mean
    slips = {
        "does not divide the pixels by 255": (255 * pixels - mean) / std,
        "multiplies the input by 255": 255 * site.x,
        "divides the input by 255": site.x / 255,
        "takes the pixels as 0 to 1": pixels,
        "takes the pixels as 0 to 255": 255 * pixels,
        "takes the pixels as -1 to 1": 2 * pixels - 1,
        "does not subtract the mean": pixels / std,
        "does not divide by the std": pixels - mean,
        "multiplies by the std": (pixels - mean) * std,
        "swaps the mean and the std": (pixels - std) / np.where(mean, mean, 1),
        "has the mean and std in reverse channel order": (pixels - np.flip(mean)) / np.flip(std),
    }
    seen = [site.x]
    for slip, values in slips.items():
        if not any(np.allclose(values, other, 1e-5, 1e-6) for other in seen):
            seen.append(values)
            edit = site.node.writing(always(values.astype(site.x.dtype)))
            yield Hypothesis(edit, f"The port {slip}.", port=slip, reference=right)


@cause("input.normalisation", (INPUT,), NORMALISED, fallback=True)
def any_gain_and_offset(site: Site) -> Iterator[Fitted]:
    axis = colour_axis(site.x)
    shape = [-1 if index == axis else 1 for index in range(site.x.ndim)]

    def using(*values: float) -> Hypothesis:
        gain, offset = np.array(values, np.float32).reshape(2, *shape)
        gains, offsets = (", ".join(f"{value:g}" for value in part.flat) for part in (gain, offset))
        message = f"The port's input is ({gains}) x the reference's + ({offsets})."
        port = {"gain": values[: gain.size], "offset": values[gain.size :]}
        edit = site.node.writing(lambda x: x * gain + offset)
        return Hypothesis(edit, message, port=port, reference={"gain": 1, "offset": 0}, rare=True)

    if site.x.dtype.kind == "f":
        count = 1 if axis is None else 3
        yield Fitted(using, [(1.0,) * count + (0.1,) * count])


@cause("input.crop", (INPUT,), "Crop or resize from the same origin as the reference.")
def off_by_a_pixel(site: Site) -> Iterator[Hypothesis]:
    if site.x.ndim != 4 or colour_axis(site.x) == 3:
        return
    for steps in itertools.product((0, 1, -1), repeat=2):
        for mode in ("edge", "constant") if any(steps) else ():
            edit = site.node.writing(partial(shifted, steps, mode=mode))
            message = f"The port's image is shifted by {list(steps)} pixels."
            yield Hypothesis(edit, message, port=list(steps), reference=[0, 0], rare=True, rough=True)


@cause("input.sign", (INPUT,), "Subtract 128 from each pixel instead of casting it to int8.")
def cast_to_signed(site: Site) -> Iterator[Hypothesis]:
    """Pixels from 128 up wrap round to negative values."""
    mean, std, _ = statistics(site.x)
    message = "The port casts unsigned pixels to int8, so those from 128 up wrap round."
    if (grid := site.graph.grids.get(site.node.output)) and grid.dtype == "int8":
        edit = site.node.writing(always(grid.real(grid.integers(site.x) ^ np.int8(-128))))
        yield Hypothesis(edit, message, port="(int8) pixel", reference="pixel - 128")
    pixels = (site.x * std + mean) * 255
    wrapped = pixels - 256 * (pixels > 127.5)
    for moved in (wrapped, wrapped + 128):
        edit = site.node.writing(always(((moved / 255 - mean) / std).astype(site.x.dtype)))
        yield Hypothesis(edit, message, port="(int8) pixel", reference="pixel - 128", rare=True)
