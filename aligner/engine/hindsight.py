"""A second look at the layers that were settled before the port's mistakes were known."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from aligner.engine import under_floor
from aligner.engine.check import Check
from aligner.engine.replay import Replay
from aligner.engine.scene import Scene
from aligner.model.operators import ReplayError
from aligner.model.segment import Segment
from aligner.result import Alternative


def look_back(scene: Scene, checks: Sequence[Check]) -> None:
    """A mistake that is proved in a later layer may be what an earlier one could only hint at."""
    now = scene.replay
    for check in checks:
        unproved = check.finding and check.explanation and not check.explanation.shown
        if (
            not check.judgement
            or not check.replayed
            or not (unproved or (check.passed and not check.finding))
        ):
            continue
        scene.replay = Replay(now.graph, now.reference, now.placed, check.edits, now.read)
        with suppress(ReplayError):
            if check.passed:
                under_floor.look(scene, check, afresh=False)
            else:
                _recall(scene, check, scene.replay.segment(check.pair.name))
    scene.replay = now


def _recall(scene: Scene, check: Check, segment: Segment) -> None:
    old, fitted = check.finding, bool(check.explanation and check.explanation.edits)
    explanation = scene.diagnosis.recall(check, scene.evidence(check, segment))
    if not old or not explanation or (explanation.mistakes[0].cause == old.cause and not explanation.shown):
        return
    if fitted and not explanation.shown:
        rival = Alternative(cause=old.cause, message=old.message)
        explanation = replace(
            explanation, mistakes=[structs.replace(explanation.mistakes[0], alternatives=(rival,))]
        )
    scene.blame(check, segment, explanation)
