"""Patterns in where the values lie, and where the wrong ones do."""

import itertools

import numpy as np

from aligner.causes.geometry import shifted
from aligner.causes.patterns.view import Pattern, View, likely, spans
from aligner.causes.site import Site
from aligner.judge.evidence import Evidence
from aligner.judge.metrics import measure, rms
from aligner.model.window import WINDOWED
from aligner.result import Mistake
from aligner.trace.tensor import Array

_LOOP_FIX = "Check the bounds of the loops, and any remainder of a vector loop."


def shifted_output(view: View) -> Pattern | None:
    """The right values, a few places along: in the picture, or in memory."""
    evidence, shape = view.evidence, view.expected.shape
    if not view.finite or view.port.size < 16 or measure(view.port, view.expected).rel_l2 < 0.01:
        return None
    port, expected = (
        v[:, :: max(shape[1] // 8, 1)] if len(shape) > 2 else v for v in (view.port, view.expected)
    )
    before = rms(port - expected)
    for steps in (
        itertools.product((0, 1, -1, 2, -2), repeat=min(len(shape) - 2, 2)) if len(shape) > 2 else ()
    ):
        inner = (
            *(slice(None),) * (len(shape) - len(steps)),
            *(slice(abs(step) + 1, -abs(step) - 1) for step in steps),
        )
        left = (port - shifted(steps, expected))[inner]
        if any(steps) and left.size >= 16 and rms(left) < 0.05 * before and rms(port[inner]):
            message = f"The output is the model's, shifted by {list(steps)} positions."
            fix = "Check the leading padding, and where the first window starts."
            return Pattern(
                likely("padding.shift", message, fix, port=list(steps), reference=0), 0, None, False
            )
    port, expected = evidence.to_memory(view.port), evidence.to_memory(view.expected)
    line = port.size // shape[1] if len(shape) > 2 and not evidence.channel_last else 0
    for step in (sign * n for n in (1, 2, 3, 4, 8, 16, line) for sign in (1, -1) if 0 < n < port.size / 4):
        ours, theirs = (port[step:], expected[:-step]) if step > 0 else (port[:step], expected[-step:])
        if rms(ours[:50_000] - theirs[:50_000]) < 0.01 * before and rms(ours[:50_000]):
            message = (
                "The buffer holds the right values, "
                f"{abs(step):,} places too {'late' if step > 0 else 'early'}."
            )
            mistake = likely("memory.offset", message, "Check the output pointer.", port=step, reference=0)
            return Pattern(mistake, 0, None, False)
    return None


def permuted(view: View) -> Pattern | None:
    """The right values in another order."""
    if not view.finite or view.port.size < 8:
        return None
    left = measure(np.sort(view.port, axis=None), np.sort(view.expected, axis=None)).rms
    if left > 2 * view.evidence.floor.rms or left > 0.01 * rms(view.evidence.error):
        return None
    how = "in another order"
    for axes in itertools.permutations(range(view.expected.ndim)) if view.expected.ndim < 5 else ():
        if (
            rms(view.port - view.expected.transpose(axes).reshape(view.port.shape))
            <= 2 * view.evidence.floor.rms
        ):
            how = (
                "channel-last"
                if axes[-1] == 1 and len(axes) > 2
                else f"with its axes in the order {list(axes)}"
            )
    for axis in range(view.expected.ndim):
        if rms(np.sort(view.port, axis) - np.sort(view.expected, axis)) <= 2 * view.evidence.floor.rms:
            how = "with its channels in another order" if axis == 1 else f"in another order along axis {axis}"
    fix = "Use one order in the layer that writes the buffer and in the one that reads it."
    return Pattern(
        likely("layout.permuted", f"The tensor holds the right values, {how}.", fix), 0, None, False
    )


def confined(view: View) -> Pattern | None:
    """The wrong values keep to a border, a stretch of memory, some channels or one sign."""
    evidence, size = view.evidence, np.abs(view.evidence.error)
    if size.size < 8 or not view.finite or size.max() < 4 * evidence.floor.absolute:
        return None
    # A later global pool spreads a little of the error everywhere.
    major = size > 0.05 * np.sort(size, axis=None)[-4]
    faint = rms(np.where(major, 0, size)) < 0.15 * rms(size) and major.sum() < 0.8 * evidence.wrong.sum()
    for wrong, left in ((evidence.wrong, 0.02), (major, 0.16))[: 1 + faint]:
        if wrong.any() and (mistake := _stretch(view, wrong) or _border(view, wrong)):
            return Pattern(mistake, left, None, complete=False)
    wrong = evidence.wrong
    mistake = _first_only(view, wrong) or _lines(view, wrong)
    if not mistake and wrong.sum() >= 16 and view.z[wrong].max() <= 0 and (view.z > 0).mean() > 0.1:
        mistake = likely("activation.negative", "Only values below zero are wrong.", "Check the activation.")
    if (
        not mistake
        and 8 <= wrong.sum() < 0.9 * np.count_nonzero(view.expected)
        and not view.port[wrong].any()
    ):
        message = f"{wrong.sum():,} values are zero, and all the others are right."
        mistake = likely("memory.unwritten", message, _LOOP_FIX)
    if mistake:
        return Pattern(mistake, 0.04, None, complete=False)
    if (
        wrong.mean() < 0.05
        and rms(np.where(wrong, 0, size)) < evidence.floor.rms / 3
        and size.max() > 0.1 * rms(view.expected)
    ):
        message = f"Only {wrong.sum():,} scattered values are wrong."
        return Pattern(
            likely("memory.corrupted", message, "Look for a stray write, or a race between threads."),
            0.3,
            None,
            False,
        )
    return None


def _garbage(view: View, wrong: Array) -> bool:
    """Whether the wrong values owe nothing to the right ones."""
    port, expected = view.port[wrong], view.expected[wrong]
    if rms(port - expected) < 0.2 * rms(expected):
        return False
    return (
        port.size < 4
        or np.ptp(port) == 0
        or measure(port - port.mean(), expected - expected.mean()).cosine < 0.3
    )


def _stretch(view: View, wrong: Array) -> Mistake | None:
    at = np.flatnonzero(view.evidence.to_memory(wrong))
    start, stop = int(at[0]), int(at[-1]) + 1
    if (
        (stop - start > 0.6 * wrong.size and start < 0.1 * wrong.size)
        or at.size < 0.15 * (stop - start)
        or not _garbage(view, wrong)
    ):
        return None
    where = f"Only values {start:,}-{stop - 1:,} of the buffer's {wrong.size:,} are wrong."
    if wrong.size - stop <= 0.5 * (stop - start):
        return likely(
            "memory.remainder",
            f"{where} The end is never written.",
            _LOOP_FIX,
            port=start,
            reference=wrong.size,
        )
    return likely(
        "memory.overrun", where, "Check the sizes of the buffers beside this one.", port=[start, stop]
    )


def _border(view: View, wrong: Array) -> Mistake | None:
    if wrong.ndim < 3:
        return None
    picture = np.asarray(wrong.any(axis=(0, 1)))
    names = ("plane", "row", "column")[-picture.ndim :]
    start = _start_only(picture)
    if start and view.evidence.segment:
        message = "Only the first few positions are wrong, as when the start of a buffer is overwritten."
        return likely("memory.overrun", message, "Check the sizes of the buffers beside this layer's.")
    for width in range(1, 7):
        sides = [
            (axis, end) for axis in range(picture.ndim) for end in (0, 1) if picture.shape[axis] > 2 * width
        ]
        covers = {side: _edge(picture.shape, *side, width) for side in sides}
        for count in range(1, len(sides) + 1):
            for chosen in itertools.combinations(sides, count):
                cover = np.logical_or.reduce([covers[side] for side in chosen])
                if (picture & ~cover).any() or picture.sum() < 0.4 * cover.sum() / width:
                    continue
                parts = [f"{('first', 'last')[end]} {names[axis]}" for axis, end in chosen]
                where = "the border" if count == 2 * picture.ndim else "the " + " and the ".join(parts)
                message = f"Only {where} is wrong" + (f", {width} deep." if width > 1 else ".")
                segment = view.evidence.segment
                windowed = not segment or any(
                    node.op in (*WINDOWED, "Pad", "ConvTranspose") for node in segment.nodes
                )
                if not windowed or (
                    count == 1
                    and (chosen[0][1] or not np.ptp(view.port[wrong]))
                    and (_garbage(view, wrong) or (segment and _padded_sides(view) > 1))
                ):
                    return likely("memory.remainder", message, _LOOP_FIX)
                return likely("padding.border", message, "Check what the window finds outside the input.")
    return None


def _padded_sides(view: View) -> int:
    """The fewest sides on which any window of the segment reaches outside its input; 9 if none does."""
    segment, graph = view.evidence.segment, view.evidence.graph
    assert segment and graph
    windows = [
        Site(node, segment, graph, view.evidence).window for node in segment.nodes if node.op in WINDOWED
    ]
    counts = [sum(pad > 0 for pad in (*w.before, *w.trailing(w.output))) for w in windows]
    return min(filter(None, counts), default=9)


def _start_only(picture: Array) -> bool:
    """Whether the wrong positions keep to the first corner, which no mistake in padding does."""
    if picture.ndim != 2 or min(picture.shape) < 4 or not picture[:2, :2].any():
        return False
    rows, columns = (int(np.flatnonzero(picture.any(axis=axis))[-1]) + 1 for axis in (1, 0))
    return bool(rows <= 0.6 * picture.shape[0]) and bool(
        columns < picture.shape[1] - 1 or picture[rows - 1].mean() < 0.7
    )


def _edge(shape: tuple[int, ...], axis: int, end: int, width: int) -> Array:
    edge = np.zeros(shape, bool)
    np.moveaxis(edge, axis, 0)[slice(-width, None) if end else slice(width)] = True
    return edge


def _first_only(view: View, wrong: Array) -> Mistake | None:
    """Only what is computed first is right."""
    if (
        wrong.ndim < 3
        or wrong.shape[1] < 2
        or wrong.mean() < 0.2
        or not wrong[:, 1:].any(axis=(0, *range(2, wrong.ndim))).mean() > 0.9
    ):
        return None
    if rms(view.evidence.error) < 0.02 * rms(view.expected):
        return None
    firsts = {
        "channel": wrong[:, 0],
        "position": wrong.reshape(*wrong.shape[:2], -1)[..., 0],
        "row": wrong[:, :, 0],
    }
    lives = {"channel": view.expected[:, 0], "position": view.expected.reshape(*wrong.shape[:2], -1)[..., 0]}
    for part in ("row", "channel", "position"):
        if not firsts[part].any() and np.count_nonzero(lives.get(part, view.expected[:, :, 0])) >= 4:
            fix = "Check that the output pointer advances, and that the output does not overlap the input."
            return likely("memory.aliasing", f"Only the first {part} is right.", fix)
    return None


def _lines(view: View, wrong: Array) -> Mistake | None:
    """Whole channels, rows or columns."""
    for axis, name, at in _confinements(wrong):
        size = wrong.shape[axis]
        if at[-1] - at[0] < 1.5 * at.size and (at[-1] == size - 1 or _garbage(view, wrong)):
            cause = "memory.remainder" if at[-1] == size - 1 else "memory.region"
            return likely(
                cause, f"Wrong in {name} {spans(at)} only, of {size}.", _LOOP_FIX, port=at.tolist()[:64]
            )
        if axis > 1 and at.size > 1 and np.ptp(np.diff(at)) == 0:
            return likely("memory.region", f"Wrong in {name} {spans(at)} only, of {size}.", _LOOP_FIX)
    return None


def _confinements(wrong: Array) -> list[tuple[int, str, Array]]:
    names = (
        ("samples", "channels", "rows", "columns")
        if wrong.ndim == 4
        else ("samples", "channels", "positions")
    )
    found = []
    for axis, name in enumerate(names[: wrong.ndim] if 1 < wrong.ndim < 5 else ()):
        at = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        if 0 < at.size <= 0.6 * wrong.shape[axis]:
            found.append((axis, name, at))
    return found


def drifted(view: View) -> Pattern | None:
    """With no model: a strided layer that starts at another pixel moves its output by a fraction of one."""
    if view.evidence.segment or view.port.ndim != 4 or min(view.port.shape[2:]) < 4 or not view.finite:
        return None
    port, expected = (side - side.mean(axis=(2, 3), keepdims=True) for side in (view.port, view.expected))
    leans = []
    for step in ((1, 0), (0, 1)):
        ahead, behind = (
            (port * shifted(s, expected)).sum(axis=(0, 2, 3)) for s in (step, (-step[0], -step[1]))
        )
        alive = ahead != behind
        agree = float(np.sign(ahead - behind)[alive].mean()) if alive.sum() >= 6 else 0.0
        leans.append(round(agree) if abs(agree) > max(0.7, 2.4 / np.sqrt(max(alive.sum(), 1))) else 0)
    if not any(leans) or abs(rms(port) / (rms(expected) or 1) - 1) > 0.3:
        return None
    message = f"The output is displaced by part of a position, towards {leans}, in nearly every channel."
    fix = "Check on which side a strided layer pads: TensorFlow's SAME differs from symmetric padding."
    return Pattern(likely("padding.side", message, fix), 0.5, None, False)


def summary(evidence: Evidence, wrong: Array | None = None) -> str:
    """The error's shape in a sentence."""
    wrong = evidence.wrong if wrong is None else wrong
    error = measure(evidence.port, evidence.expected)
    where = " and ".join(f"{name} {spans(at)}" for _, name, at in _confinements(wrong))
    spread = (
        f"{wrong.mean():.0%} of the values are wrong"
        if wrong.mean() >= 0.01
        else "The error is thinly spread"
    )
    if 0 < wrong.mean() < 0.01:
        spread = f"{wrong.sum():,} of {wrong.size:,} values are wrong"
    return (
        f"{spread}{f', in {where} only' if where else ''}; the worst, at {list(error.worst_at)}, "
        f"is {error.worst_port:.6g} for {error.worst_expected:.6g}."
    )
