"""The operators that move values: reshapes, slices, joins, pads and resizes."""

from collections.abc import Callable
from functools import partial

from aligner.model.tflite.builder import Builder, UnsupportedError, order, planar, planar_axis

_ONNX_TYPES = {"int32": 6, "int64": 7}


def _reshape(b: Builder) -> None:
    b.reshaped(b.input(), b.slot(0).shape, b.output.shape, b.output.grid)


def _transpose(b: Builder) -> None:
    b.add("Transpose", b.input(), perm=tuple(planar_axis(axis, b.rank()) for axis in planar(b.numbers(1))))


def _concatenate(b: Builder) -> None:
    inputs = map(b.input, range(len(b.operator.inputs)))
    b.add("Concat", *inputs, axis=planar_axis(b.options.axis, b.rank()))


def _pack(b: Builder) -> None:
    axis = b.literal([b.options.axis])
    parts = [b.inner("Unsqueeze", [b.stored(i), axis], b.slot(i).grid) for i in range(len(b.operator.inputs))]
    b.from_stored(b.add("Concat", *parts, axis=b.options.axis))


def _split(source: int, axis_at: int, b: Builder) -> None:
    (axis,) = b.numbers(axis_at)
    sizes = b.literal([slot.shape[axis] for slot in b.operator.outputs])
    b.add("Split", b.input(source), sizes, axis=planar_axis(axis, b.rank(source)))


def _unpack(b: Builder) -> None:
    """With its axis in front and merged into the next, equal parts of that have the outputs' shape."""
    rank, (first, *rest) = b.rank(), b.output.shape
    if rank > 4:
        raise UnsupportedError
    axis, count, grid = b.options.axis % rank, len(b.operator.outputs), b.slot(0).grid
    turned = b.inner("Transpose", [b.stored()], grid, perm=(axis, *(n for n in range(rank) if n != axis)))
    merged = b.inner("Reshape", [turned, b.literal([count * first, *rest])], grid)
    b.add("Split", merged, b.literal([first] * count), axis=0)


def _pad(b: Builder, mode: str = "constant") -> None:
    amounts = b.numbers(1)
    pads = b.literal([*planar(amounts[::2]), *planar(amounts[1::2])])
    b.add("Pad", b.input(), pads, *([b.input(2)] if b.has(2) else []), mode=mode)


def _mirror_pad(b: Builder) -> None:
    symmetric = b.options.mode == 1
    if symmetric and max(b.numbers(1)) > 1:
        raise UnsupportedError
    _pad(b, "edge" if symmetric else "reflect")


def _slice(b: Builder) -> None:
    _take(b, [range(start, start + size) for start, size in zip(b.numbers(1), b.output.shape, strict=True)])


def _strided_slice(b: Builder) -> None:
    options, shape = b.options, b.slot(0).shape
    if options.ellipsisMask or options.newAxisMask or options.offset:
        raise UnsupportedError
    spans = [range(size) for size in shape]
    for axis, (start, stop, step) in enumerate(zip(b.numbers(1), b.numbers(2), b.numbers(3), strict=True)):
        start = None if options.beginMask >> axis & 1 else start
        stop = None if options.endMask >> axis & 1 else stop
        shrunk = options.shrinkAxisMask >> axis & 1
        spans[axis] = spans[axis][start:][:1] if shrunk else spans[axis][start:stop:step]
    _take(b, spans)


def _take(b: Builder, spans: list[range]) -> None:
    # ONNX counts a negative end from the back, so a reversed slice must end further out.
    bounds = [(span.start, span.stop if span.stop >= 0 else -(2**31), span.step) for span in planar(spans)]
    starts, ends, steps = map(b.literal, zip(*bounds, strict=True))
    name = b.add("Slice", b.input(), starts, ends, b.literal(range(len(spans))), steps)
    if (shape := tuple(map(len, spans))) != b.output.shape:
        b.reshaped(name, shape, b.output.shape, b.output.grid)


def _resize(mode: str, b: Builder) -> None:
    corners, centres = b.options.alignCorners, b.options.halfPixelCenters
    sizes = zip(b.slot(0).shape[1:3], b.output.shape[1:3], strict=True)
    # The signed kernels hold the ratio in 10 bits. Where that is inexact, they are off by many steps.
    inexact = any(512 * (old - corners) % max(new - corners, 1) for old, new in sizes)
    if (corners and centres) or (inexact and mode == "linear" and b.output.dtype in ("int8", "int16")):
        raise UnsupportedError
    b.add(
        "Resize",
        *(b.input(), "", "", b.literal(planar(b.output.shape))),
        mode=mode,
        coordinate_transformation_mode="align_corners"
        if corners
        else "half_pixel"
        if centres
        else "asymmetric",
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )


def _shape(b: Builder) -> None:
    axes = b.literal([order(b.rank()).index(axis) for axis in range(b.rank())])
    b.add("Cast", b.add("Gather", b.add("Shape", b.input()), axes), to=_ONNX_TYPES[b.output.dtype])


RULES: dict[str, Callable[[Builder], object]] = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshape),
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": partial(_split, 1, 0),
    "SPLIT_V": partial(_split, 0, 2),
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "DEPTH_TO_SPACE": lambda b: b.add("DepthToSpace", b.input(), blocksize=b.options.blockSize, mode="DCR"),
    "SPACE_TO_DEPTH": lambda b: b.add("SpaceToDepth", b.input(), blocksize=b.options.blockSize),
    "SHAPE": _shape,
}
