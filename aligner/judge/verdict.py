"""Judging a port's tensor against its segment, whatever the arithmetic."""

from aligner.judge.blur import Blur
from aligner.judge.floor import Floor, Judgement, derive, lowest
from aligner.judge.metrics import measure
from aligner.judge.precision import Precision
from aligner.judge.steps import flips, grid_of, judge_steps, roundings, step_beyond
from aligner.model.segment import Segment
from aligner.trace.tensor import Array

_SHARP = Blur()


def judge(
    port: Array, segment: Segment, precision: Precision, blur: Blur = _SHARP, given: Floor | None = None
) -> Judgement:
    """Deriving the floor costs a second replay, so it is done only when the lowest floor does not hold."""
    expected = segment.output
    if given is None and (grid := grid_of(segment)):
        return judge_steps(port, segment, grid)
    error = measure(port, expected)
    if given is None and expected.dtype.kind != "f":
        given = Floor.given(0, 0)
    floor = given or blur.added(lowest(segment, precision, error.expected_rms), error.expected_rms)
    if floor.holds(port, expected, error):
        return Judgement(error, floor, True)
    floor = given or floor_of(segment, precision, blur, error.expected_rms)
    return Judgement(error, floor, floor.holds(port, expected, error))


def floor_of(segment: Segment, precision: Precision, blur: Blur, size: float) -> Floor:
    floor = derive(segment, precision)
    # Integer layers, and float ones after them.
    if roundings(segment) and not grid_of(segment) and segment.output.size:
        more = flips(segment, step_beyond(segment))
        floor = Floor(
            floor.rms + more.rms, floor.absolute + more.absolute, floor.relative, floor.noise + more.noise
        )
    return blur.added(floor, size, segment)
