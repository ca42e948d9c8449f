"""One pass through the catalogue, and what its best trial is worth."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice

import numpy as np

from aligner.causes.budget import Budget
from aligner.causes.candidates import Candidate, Key, Params, candidates
from aligner.causes.catalogue import CAUSES, Cause
from aligner.causes.trial import Bench, Trial
from aligner.causes.turns import Turns
from aligner.judge.evidence import Evidence
from aligner.model.node import LINEAR, POINTWISE
from aligner.model.segment import Segment
from aligner.result import Alternative, Confidence, Mistake
from aligner.threads import in_parallel

Known = Mapping[Key, Params]
"""The mistakes that this port has been shown to make. A cause that was only likely has the rule ""."""

_CLEAR_DROP = 8
_AMPLE = 0.3  # seconds; a search that has not taken this long may as well finish


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    matches: list[Trial]
    """Those that bring the error under the floor."""
    thorough: bool
    """Whether every mistake that could rival a match was tried."""
    known: Known = field(default_factory=dict)

    @cached_property
    def ties(self) -> list[Trial]:
        """The matches that do as well as any: causes that the port has elsewhere first, then the simplest."""
        if not self.matches:
            return []
        least = min(self.matches, key=lambda trial: trial.judgement.error.rms).judgement
        exact = self.matches[0].bench.evidence.exact
        enough = 2 * least.error.rms + 4 * exact * least.floor.noise
        tied = [trial for trial in self.matches if trial.judgement.error.rms <= enough]
        seen = {name for name, _ in self.known}
        return sorted(
            tied,
            key=lambda t: (t.candidate.cause.name not in seen or t.candidate.cause.fallback, _complexity(t)),
        )

    @property
    def best(self) -> Trial | None:
        return self.ties[0] if self.ties else None

    @property
    def rivals(self) -> list[Trial]:
        best = self.ties[0]
        distinct = {_identity(trial): trial for trial in self.ties[::-1] if _rivals(trial, best)}
        return list(distinct.values())[::-1]

    @property
    def convincing(self) -> bool:
        return self.best is not None and _convincing(self.best)

    @property
    def proved(self) -> bool:
        return self.convincing and self.thorough and not self.rivals and self.ties[0].candidate.cause.listed

    def mistake(self, proved: bool) -> Mistake:
        alternatives = tuple(
            Alternative(cause=rival.candidate.cause.name, message=_message(rival), node=_nodes(rival)[0])
            for rival in self.rivals[:5]
        )
        advice = ""
        if alternatives:
            advice = (
                "These give the same output on this input. "
                "Another input (try --input random) or a tap inside "
            )
            advice += "the segment would tell them apart."
        elif not proved and self.thorough and not self.convincing:
            advice = "Too few values show it, or too faintly, for a proof. Try another input or a nearer tap."
        elif not self.thorough and self.ties[0].candidate.cause.listed:
            advice = (
                "Time ran out before every rival was tried. Raise --budget, or add a tap inside the segment."
            )
        return describe(
            self.ties[0], "proved" if proved else "likely", alternatives=alternatives, advice=advice
        )


def search(
    evidence: Evidence,
    budget: Budget,
    share: float,
    known: Known,
    causes: Sequence[Cause] = CAUSES,
    slips: Sequence[Cause] = (),
) -> Outcome:
    """Try candidates until `share` of the budget is spent. A match earns its rivals some more time."""
    assert evidence.graph
    bench = Bench(evidence, in_time=partial(budget.within, share + 0.25))
    listed = candidates(evidence, causes)
    repeated = [cause for cause in slips if any(name == cause.name for name, _ in known)]
    if trial := _made_before(bench, [*listed, *candidates(evidence, repeated)], known, budget, 0.3 * share):
        return Outcome([trial], [trial], thorough=True, known=known)
    contest = _Contest(bench, budget, share, turns := Turns(evidence.graph, evidence.name))
    rare = [candidate for candidate in listed if candidate.rare]
    contest.run(turns.common(listed))
    if not contest.decided and budget.within(share / 3):  # else their turn would never come
        rare += candidates(evidence, slips)
    contest.run(turns.of(rare))
    return Outcome(contest.trials, contest.matches, contest.thorough, known)


def _made_before(
    bench: Bench, among: Sequence[Candidate], known: Known, budget: Budget, share: float
) -> Trial | None:
    """The port makes this mistake elsewhere, which no rival can say for itself."""
    particular = (c for c in among if not (c.cause.fallback and c.cause.listed))
    for candidate in sorted(particular, key=lambda candidate: -len(candidate.parts)):
        for params in {known[key] for key in candidate.keys if key in known}:
            trial, passed = _checked(bench, candidate, params)
            if trial and passed and trial.params == params and _convincing(trial):
                return trial
            if not budget.within(share):
                return None
    return None


@dataclass
class _Contest:
    bench: Bench
    budget: Budget
    share: float
    turns: Turns
    queue: deque[Candidate] = field(default_factory=deque)
    """The next to be tried. Once there is a match it holds all that are left, its rivals first."""
    trials: list[Trial] = field(default_factory=list)
    matches: list[Trial] = field(default_factory=list)
    """The leader first."""
    neighbours: set[str] = field(default_factory=set)
    dropped: bool = False
    """Whether time ran out for a candidate that had left the queue."""

    @property
    def decided(self) -> bool:
        """Whether a particular mistake leads, so that no slip could stand against it."""
        return any(
            match.healthy and not (match.candidate.cause.fallback or match.hypotheses[0].odd)
            for match in self.matches
        )

    def run(self, more: Iterator[Candidate]) -> None:
        self._rivals_first(more)
        for tried, passed in in_parallel(self._in_time, self._pending(more)):
            if tried:
                self.trials.append(tried)
                self.turns.seen(tried.candidate, tried.effect)
            if tried and passed:
                self.matches.append(tried)
                self.matches.sort(key=lambda match: not match.healthy)
                if self.matches[0] is tried:
                    self.bench = Bench(self.bench.evidence, tight=True) if tried.healthy else self.bench
                    self.neighbours = _around(self.bench.segment, tried.candidate.places)
                self._rivals_first(more)

    @property
    def thorough(self) -> bool:
        return not self.dropped and (not self.queue or self._settled())

    def _settled(self) -> bool:
        """An error that falls a hundredfold in many values is not also made by a mistake somewhere else."""
        leader = self.matches[0] if self.matches else None
        strong = leader and leader.drop > 100 and leader.healthy and self.bench.evidence.port.size >= 10
        return bool(strong) and not self._is_near(self.queue[0]) and self.budget.spent > _AMPLE

    def _pending(self, more: Iterator[Candidate]) -> Iterator[tuple[Bench, Candidate]]:
        while True:
            self.queue += islice(more, not self.queue)
            if not self.queue or self._settled() or not self._has_time(self.queue[0]):
                return
            yield self.bench, self.queue.popleft()

    def _has_time(self, candidate: Candidate) -> bool:
        return self.budget.within(self.share + 0.5 * self._is_near(candidate))

    def _in_time(self, item: tuple[Bench, Candidate]) -> tuple[Trial | None, bool]:
        """A few candidates wait for each worker, and one run of a large segment is slow."""
        if self.matches or self.budget.spent < (self.share + 0.05) * self.budget.seconds:
            return _checked(*item)
        self.dropped = True
        return None, False

    def _rivals_first(self, more: Iterator[Candidate]) -> None:
        if self.matches:
            decided = self.decided
            waiting = [other for other in (*self.queue, *more) if other.cause.listed or not decided]
            self.queue = deque(sorted(waiting, key=lambda candidate: not self._is_near(candidate)))

    def _is_near(self, candidate: Candidate) -> bool:
        if not self.matches:
            return False
        if len(self.matches[0].candidate.parts) > 1:
            return len(candidate.parts) > 1 and not candidate.example.rare and candidate.cause.listed
        node = candidate.example.nodes[0]  # what one layer writes wrongly, the next may have read wrongly
        misread = [node.inputs[0]] if any(index == 0 for index, _ in node.reads) else []
        return len(candidate.parts) == 1 and not self.neighbours.isdisjoint([*candidate.places, *misread])


def describe(trial: Trial, confidence: Confidence, **more: object) -> Mistake:
    first, cause = trial.hypotheses[0], trial.candidate.cause
    return Mistake(
        cause=cause.name,
        confidence=confidence,
        message=_message(trial),
        fix=cause.fix,
        params={"port": first.port, "reference": first.reference},
        nodes=_nodes(trial),
        **more,  # type: ignore[arg-type]
    )


def _checked(bench: Bench, candidate: Candidate, start: Params | None = None) -> tuple[Trial | None, bool]:
    with np.errstate(all="ignore"):
        trial = bench.attempt(candidate, None if start is None else [start])
    passed = bool(trial and bench.could_pass(trial) and trial.judgement.passed and trial.drop > 2)
    if trial and not passed:
        trial.__dict__.pop("segment", None)  # its tensors are large, and can be made again
    return trial, passed


def _convincing(trial: Trial) -> bool:
    """Only rounding is left, and far more values came right than were fitted."""
    evidence, fitted = trial.bench.evidence, len(trial.params)
    if fitted and trial.params[0] == 0 and trial.params not in trial.candidate.starts:
        return False  # too many mistakes make a term vanish
    if not trial.candidate.cause.listed and not np.isfinite(evidence.port).all():
        return False  # and too many make a NaN
    if trial.candidate.cause.name == "scale.constant" and abs(trial.params[0] - 1) < 1e-3:
        return False  # a wrong eps, folded, is nearly that too
    if not trial.healthy or trial.drop < _CLEAR_DROP or not trial.pinned:
        return False
    telling = evidence.port.size
    if not trial.bench.resized:
        telling = int(np.count_nonzero(np.abs(evidence.error) > _CLEAR_DROP * trial.judgement.error.rms))
    # Many mistakes drive nearly every value to the ends of its range.
    ends = (evidence.port == evidence.port.min()) | (evidence.port == evidence.port.max())
    unsaturated = np.count_nonzero(~ends) >= max(4, 0.05 * ends.size)
    if evidence.blur.bits and not unsaturated:
        return False
    if evidence.grid:
        # Each value that comes right to the step is only a bit or so of evidence.
        left = np.count_nonzero(trial.evidence.error)
        return bool(unsaturated and telling >= 12 + 8 * fitted + 4 * left)
    varied = bool((evidence.port != evidence.port.flat[0]).any())
    return varied and telling >= 3 + 4 * fitted and (telling - fitted) * np.log10(min(trial.drop, 1e7)) >= 9


def _around(segment: Segment, places: frozenset[str]) -> set[str]:
    """Where an equivalent mistake can be: at these nodes, and next to them through pointwise ones."""
    around = set(places)
    for _ in range(3):
        for node in segment.nodes:
            if node.output in places or (node.output in around and node.op in POINTWISE):
                around.update(
                    node.inputs,
                    (reader.output for reader in segment.readers(node.output) if reader.op not in LINEAR),
                )
    return around


def _complexity(trial: Trial) -> tuple[bool | int, ...]:
    candidate, cause = trial.candidate, trial.candidate.cause
    general = trial.hypotheses[0].odd, cause.fallback
    return *general, len(trial.params), len(candidate.parts), not cause.listed, candidate.example.rare


def _identity(trial: Trial) -> tuple[str, str]:
    return trial.candidate.cause.name, repr(trial.hypotheses[0].port)


def _rivals(other: Trial, best: Trial) -> bool:
    """A general mistake is no rival to a particular one that it includes, nor is one mistake spelt twice."""
    ours, theirs = best.candidate.cause, other.candidate.cause
    # A plain gain does stand against a mistake that had to fit more parameters to do the same.
    simpler = len(other.params) < len(best.params) and best.params not in best.candidate.starts
    includes = theirs.family == ours.family and len(other.params) > len(best.params)
    if includes or (theirs.fallback > ours.fallback and not simpler and not best.hypotheses[0].odd):
        return False
    refitted = (
        theirs is ours and bool(other.params) and np.allclose(other.params, best.params, rtol=0.1, atol=0)
    )
    return _identity(other) != _identity(best) and not refitted


def _nodes(trial: Trial) -> tuple[str, ...]:
    return tuple(hypothesis.nodes[0].name for hypothesis in trial.hypotheses)


def _message(trial: Trial) -> str:
    return trial.hypotheses[0].message
