"""Asking the prover about one layer after another, with what earlier answers taught."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from aligner.engine.check import Check
from aligner.engine.options import Options
from aligner.engine.practice import Practice
from aligner.progress import Progress
from aligner.result import Mistake
from aligner.trace.tensor import Array

if TYPE_CHECKING:
    from aligner.causes.candidates import Key, Params
    from aligner.causes.prover import Explanation
    from aligner.judge.evidence import Evidence

T = TypeVar("T")

_SAMPLES = 3  # of one layer; later samples are judged, but add nothing to its cause
_LEAST_SHARE = 0.08


class Diagnosis:
    def __init__(self, options: Options, progress: Progress, enabled: bool = True) -> None:
        self.options, self.progress, self.enabled = options, progress, enabled
        self.practice = Practice()
        """That of earlier samples."""
        self._known: dict[Key, Params] = {}
        self._seconds = options.budget
        self._suspicion = options.budget / 3  # seconds, for all the layers that pass
        self._scaling = options.budget / 2
        self._rescaling: set[Key] = set()
        self._asked: Counter[str] = Counter()

    def suspect(self, check: Check, evidence: Evidence, only: Container[str] | None) -> Explanation | None:
        """For a layer that passes: a mistake that is proved although its error lies under the floor."""
        from aligner.causes.budget import Budget
        from aligner.causes.prover import under_the_floor

        if not self.enabled or self._suspicion <= 0:
            return None
        budget = Budget(self._suspicion, f"Looking closer at {check.names[0]}", self.progress)
        explanation = under_the_floor(evidence, budget, self._known, only)
        self._known |= explanation.shown if explanation else {}
        self._suspicion -= 0 if explanation else budget.spent
        return explanation

    def first_mistake(self, evidence: Evidence, test: Callable[[Array], T | None]) -> T | None:
        """What `test` makes of the first output that it likes, of those under each listed mistake."""
        from aligner.causes.budget import Budget
        from aligner.causes.candidates import candidates
        from aligner.model.operators import ReplayError

        assert evidence.segment
        budget = Budget(self._scaling, f"Finding the scale of {evidence.name}", self.progress)
        listed = [c for c in candidates(evidence) if not c.fitted] if self.enabled else []
        for candidate in sorted(listed, key=lambda c: (self._rescaling.isdisjoint(c.keys), -len(c.parts))):
            if not budget.within(1):
                break
            with suppress(ReplayError, IndexError):
                if found := test(evidence.segment.run(n for made in candidate.make(()) for n in made.nodes)):
                    self._rescaling.update(candidate.keys)
                    return found
        self._scaling = max(self._scaling - 0.7 * budget.spent, _LEAST_SHARE * self.options.budget / 2)
        return None

    def explain(self, check: Check, evidence: Evidence) -> Explanation:
        from aligner.causes.budget import Budget
        from aligner.causes.prover import Explanation, explain

        layer = check.names[0]
        if not self.enabled or self._asked[layer] >= _SAMPLES:
            return Explanation([Mistake(cause="unknown", confidence="unknown", message="Not diagnosed.")])
        budget = Budget(self._seconds, f"Finding the cause in {layer}", self.progress)
        explanation = explain(evidence, budget, self._known)
        self._known |= explanation.shown | {
            (m.cause, ""): () for m in explanation.mistakes if explanation.edits
        }
        if not all(self.options.accepts(mistake.cause, check.names) for mistake in explanation.mistakes):
            self._asked[layer] += 1
        if not explanation.edits:
            # Fifty layers that nothing explains must not take fifty times as long as one.
            self._seconds = max(self._seconds - 0.7 * budget.spent, _LEAST_SHARE * self.options.budget)
        return explanation
