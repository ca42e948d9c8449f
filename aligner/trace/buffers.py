"""The raw buffers of ncnn and MNN: channels packed in groups, and each group aligned to 16 bytes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from aligner.trace.sifting import Namesakes
from aligner.trace.tensor import Array, Sample, Tensor, Trace

_PACKS = (1, 4, 8, 16)
_ALIGNMENT = 16  # bytes
_TRIED = 3  # feature maps that may show the convention
_PIXELS = 64  # of each channel, to tell one reading from another
_SURE = 0.99
_LIKE = 0.7  # correlations; the lower one survives most faults in earlier layers


class _Form(NamedTuple):
    """One way in which a file holds a feature map."""

    channels: int
    plane: int
    """The values of one channel."""
    pack: int
    stride: int
    """The values from one group of channels to the next."""
    dtype: str

    @property
    def plain(self) -> bool:
        return self.pack == 1 and self.stride == self.plane

    def planar(self, values: Array) -> Array:
        groups = values.reshape(-1, self.stride)[:, : self.plane * self.pack]
        return (
            groups.reshape(-1, self.plane, self.pack).swapaxes(1, 2).reshape(-1, self.plane)[: self.channels]
        )


def unpacked(trace: Trace, other: Trace, namesakes: Namesakes) -> Trace:
    """With its headerless feature maps made planar, if they are not. `other` gives the shapes."""
    ours = [t for t in trace.sample(0).tensors if not t.dtype] if trace.count and other.count else []
    maps = [t for t in other.sample(0).tensors if _extent(t) and not t.damage] if ours else []
    if not maps or not (_is_the_habit(ours, maps, namesakes) or _shows_padding(ours, maps, namesakes)):
        return trace
    forms = dict(_chosen(ours, maps, namesakes(ours, maps)))

    def sample(index: int) -> Sample:
        whole = trace.sample(index)
        return replace(whole, tensors=[_planar(t, forms.get((t.name, t.nbytes))) for t in whole.tensors])

    packs = " or ".join(map(str, sorted({form.pack for form in forms.values()} - {1})))
    how = f"packed in groups of {packs}" if packs else f"aligned to {_ALIGNMENT} bytes"
    note = f"The buffers in {trace.origin} have their channels {how}, as ncnn's and MNN's do."
    return replace(trace, sample=sample, notes=[*trace.notes, note])


def _is_the_habit(ours: Sequence[Tensor], maps: Sequence[Tensor], namesakes: Namesakes) -> bool:
    """One odd buffer is a fault of its layer. It is a habit if most of the first ones that can tell agree."""
    tried = ours[: 3 * _TRIED]
    votes, asked = [], 0
    # Norms and activations keep any order, so the tensors up to the next window are one buffer.
    windows = (not m.op or "Conv" in m.op or "Pool" in m.op for m in maps)
    buffers = dict(zip((m.name for m in maps), accumulate(windows), strict=True))
    packed: set[int] = set()
    for tensor, namesake in zip(tried, namesakes(tried, maps), strict=True):
        readings = [(f, m) for m in ([namesake] if namesake else maps) for f in _forms(tensor, m)]
        # A single group is also channel-last, and ncnn leaves a picture's three channels as they are.
        telling = [(f, m) for f, m in readings if f.plane > 1 and f.channels > max(f.pack, 3)]
        alike = (both for both in telling[: 4 * len(_PACKS)] if _likeness(tensor, *both, True) > _SURE)
        found, model = next(alike, (None, tensor))
        if found and buffers[model.name] in packed:
            continue
        asked += bool(telling)
        votes += [not found.plain] if found else []
        packed.update([buffers[model.name]] if found and not found.plain else [])
        if len(votes) == _TRIED or votes == [False, False]:
            break
    return sum(votes) > len(votes) / 2 and sum(votes) >= min(asked, 2)


def _shows_padding(ours: Sequence[Tensor], maps: Sequence[Tensor], namesakes: Namesakes) -> bool:
    """Where big maps need no padding, a small one at the end shows it by its size."""
    plain = {math.prod(_extent(model) or ()) * width for model in maps for width in (2, 4)}
    for model in {model.shape: model for model in maps}.values():
        channels, plane = _extent(model) or (0, 0)
        sizes = {channels * -(-plane * width // _ALIGNMENT) * _ALIGNMENT for width in (2, 4)}
        sizes -= {channels * plane * width for width in (2, 4)}
        padded = [tensor for tensor in ours if tensor.nbytes in sizes]
        for tensor, namesake in zip(padded, namesakes(padded, maps) if padded else (), strict=True):
            other = namesake or model
            forms = (form for form in _forms(tensor, other) if form.stride > form.plane * form.pack)
            # A nameless file is held against many maps, so one of an ordinary size must be very like.
            least = _LIKE if namesake or tensor.nbytes not in plain else _SURE
            if any(
                _likeness(tensor, form, other) > least and form.channels * form.plane >= 8 for form in forms
            ):
                return True
    return False


def _chosen(
    ours: Sequence[Tensor], maps: Sequence[Tensor], named: Sequence[Tensor | None]
) -> Iterator[tuple[tuple[str, int], _Form]]:
    """ncnn packs each blob as its channels allow. Where a fault hides how, the like ones before it tell."""
    seen: Counter[tuple[int, int]] = Counter()
    for tensor, namesake in zip(ours, named, strict=True):
        candidates = [namesake] if namesake and any(_forms(tensor, namesake)) else maps
        scores: dict[_Form, float] = {}
        for model in candidates:
            for form in _forms(tensor, model):
                scores[form] = max(_likeness(tensor, form, model), scores.get(form, -1))
        if scores:
            habit = {f: seen[math.gcd(f.channels, 16), f.pack] + 1e-3 * seen[0, f.pack] for f in scores}
            best = max(scores, key=lambda f: (round(scores[f], 4) if scores[f] > _LIKE else 0, habit[f]))
            seen.update([(math.gcd(best.channels, 16), best.pack), (0, best.pack)] * (best.plane > 1))
            if not best.plain:
                yield (tensor.name, tensor.nbytes), best


def _extent(tensor: Tensor) -> tuple[int, int] | None:
    """The channels of a feature map, and the values of each."""
    shape = list(tensor.planar_shape or ())
    shape = shape[1:] if len(shape) > 3 and shape[0] == 1 else shape
    return (shape[0], shape[1] * shape[2]) if len(shape) == 3 and all(shape) else None


def _forms(tensor: Tensor, model: Tensor) -> Iterator[_Form]:
    """Those that give the file its size."""
    channels, plane = _extent(model) or (0, 0)
    if not 2 <= tensor.nbytes / (channels * plane) <= 64:
        return
    for dtype, width in (("float32", 4), ("float16", 2)):
        step = _ALIGNMENT // width
        for pack in _PACKS:
            for stride in dict.fromkeys((plane * pack, -(-plane * pack // step) * step)):
                if -(-channels // pack) * stride * width == tensor.nbytes:
                    yield _Form(channels, plane, pack, stride, dtype)


def _likeness(tensor: Tensor, form: _Form, model: Tensor, glance: bool = False) -> float:
    """The correlation with the other side. A `glance` reads only the start of the first channel."""
    if glance and model.layout != "hwc":
        count = min(form.plane, 16 * _PIXELS)
        ours, theirs = tensor.values(form.dtype, 0, count * form.pack)[:: form.pack], model.values(stop=count)
    else:
        planes = model.values().reshape(-1, form.channels).T if model.layout == "hwc" else model.values()
        both = form.planar(tensor.values(form.dtype)), planes.reshape(form.channels, -1)
        ours, theirs = (values[:, :: form.plane // _PIXELS + 1].ravel() for values in both)
    with np.errstate(all="ignore"):
        ours, theirs = (values - values.mean(dtype=np.float64) for values in (ours, theirs))
        likeness = float(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs)))
    return likeness if math.isfinite(likeness) else 0.0


def _planar(tensor: Tensor, form: _Form | None) -> Tensor:
    if form is None:
        return tensor

    def fetch(start: int, stop: int) -> Array:
        return (
            np.ascontiguousarray(form.planar(tensor.values(form.dtype)))
            .reshape(-1)
            .view(np.uint8)[start:stop]
        )

    return replace(tensor, nbytes=form.channels * form.plane * np.dtype(form.dtype).itemsize, fetch=fetch)
