"""What a decoder, a camera or a careless loop does to the picture."""

import numpy as np

from ...models.pictures import MEAN, STD
from ..inputs import _image, _pixels, _preprocessing
from ..kind import unlisted

YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])


def _letterboxed(pixels):
    rows = np.rint((np.arange(len(pixels)) - len(pixels) / 8) * 4 / 3).astype(int)
    return pixels.take(rows, 0, mode="clip") * ((rows >= 0) & (rows < len(pixels)))[:, None, None]


def _rows_padded(pixels):
    """A bitmap's rows end in spare bytes."""
    return np.resize(np.pad(pixels.reshape(len(pixels), -1), [(0, 0), (0, 2)]), pixels.shape)


_pixels("input.ycbcr", lambda pixels: pixels @ YCBCR.T + [0, 128, 128], unlisted)
_pixels("input.mirrored", lambda pixels: pixels[:, ::-1], unlisted)
_pixels("input.letterboxed", _letterboxed, unlisted)
_pixels("input.rows_padded", _rows_padded, unlisted)
_pixels("input.header_not_skipped", lambda pixels: np.roll(pixels, 14), unlisted)
_pixels("input.integer_division", lambda pixels: pixels // 128 * 255, unlisted)
_pixels("input.mean_in_bytes", lambda pixels: (pixels - np.uint8(116)) + 116.0, unlisted)
_pixels("input.stretched", lambda pixels: (pixels - pixels.min()) * (255 / np.ptp(pixels)), unlisted)
_preprocessing("input.first_mean_everywhere", lambda rng: {"mean": MEAN[:1], "std": STD[:1]}, unlisted)


@unlisted("input.centre_zoomed", _image, whole_network=True)
def centre_zoomed(step, rng, port):
    """The picture is cropped before it is resized, and again after."""

    def zoom(x, run):
        for axis in (2, 3):
            x = x.take(np.linspace(0.15, 0.85, x.shape[axis]).dot(x.shape[axis]).astype(int), axis)
        return x

    step.after.append(zoom)
