"""A second look at the layers that were settled before the port's mistakes were known."""

from __future__ import annotations

from collections.abc import Sequence

from aligner.engine import under_floor
from aligner.engine.check import Check
from aligner.engine.replay import Replay
from aligner.engine.scene import Scene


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
        if check.passed:
            under_floor.look(scene, check, afresh=False)
        else:
            segment = scene.replay.segment(check.pair.name)
            if explanation := scene.diagnosis.recall(check, scene.evidence(check, segment)):
                scene.blame(check, segment, explanation)
    scene.replay = now
