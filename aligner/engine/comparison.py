"""Comparing two traces, sample by sample, into one report."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from aligner.engine import coverage
from aligner.engine.diagnosis import Diagnosis
from aligner.engine.exact import demand_equality
from aligner.engine.inspection import Inspection
from aligner.engine.integer_notes import integer_notes
from aligner.engine.options import Options
from aligner.engine.reference import Reference
from aligner.engine.runs import History
from aligner.engine.sample import Compared, compare_sample
from aligner.errors import AlignError
from aligner.model.graph import Graph
from aligner.model.node import INPUT
from aligner.pairing.matching import Matcher
from aligner.progress import Progress, silent
from aligner.result import Layer, Note, Output, Report
from aligner.trace.tensor import Sample, Trace

_KEPT = 3  # samples that stay at hand for a closer look
_SEVERITY = ("ok", "inherited", "unchecked", "fault")


class Comparison:
    def __init__(
        self, ref: Trace, port: Trace, graph: Graph | None, options: Options, *, own_model: bool = True
    ) -> None:
        """`own_model` says that `ref` was recorded from `graph`, and holds all its tensors."""
        self.ref, self.port, self.graph, self.options = ref, port, graph, options
        self._own_model = own_model
        self._reference = lru_cache(maxsize=1)(self._recorded)
        self._ref_matcher, self._port_matcher = Matcher(), Matcher(options.pairs)
        self._kept: dict[int, Compared] = {}
        if not ref.count:
            raise AlignError(f"{ref.origin} holds no tensors. Record it again.")
        if not port.count:
            raise AlignError(
                f"{port.origin} holds no tensors" + (f": the port {port.stopped}." if port.stopped else ".")
            )

        if ref.count == 1 < port.count and (own_model or graph is None):
            from aligner.engine.tokens import joined

            reference = self._reference(0)
            self.port = joined(port, list(reference.slots.values()), dict(reference.pairs)) or port

    def report(self, progress: Progress = silent, diagnose: bool = True) -> Report:
        """Without `diagnose` the verdicts come sooner, and every cause is `unknown`."""
        tally = _Tally(self)
        first = previous = None
        diagnosis = Diagnosis(self.options, progress, diagnose)
        for index in range(self.port.count if self.ref.count == 1 else min(self.port.count, self.ref.count)):
            sample = self.port.sample(index)
            compared = self.sample(index, diagnosis, previous, sample)
            tally.add(index, sample, compared, first)
            previous = compared
            first = first or compared
            if not index or (len(self._kept) < _KEPT and any(check.finding for check in compared.checks)):
                self._kept[index] = compared
        return tally.report()

    def inspect(self, layer: str, sample: int = 0) -> Inspection:
        """A close look at a layer, by its name on either side."""
        if sample >= self.port.count:
            raise AlignError(f"{self.port.origin} has no sample {sample}; its last is {self.port.count - 1}.")
        if sample not in self._kept:
            self._kept[sample] = self.sample(sample, Diagnosis(self.options, silent, enabled=False))
        return Inspection.of(self._kept[sample], layer)

    def sample(
        self, index: int, diagnosis: Diagnosis, previous: Compared | None = None, sample: Sample | None = None
    ) -> Compared:
        """One sample's checks. A single reference sample serves any number of repeated runs."""
        tensors = (sample or self.port.sample(index)).tensors
        index = min(index, self.ref.count - 1)
        if self.graph is None or self._own_model:
            reference = self._reference(index)
        else:
            reference = Reference.of_model(
                self.graph, self.ref.sample(index).tensors, tensors, self._ref_matcher
            )
        replay = previous.replayed.replay if previous and previous.replayed else None
        return compare_sample(
            reference,
            tensors,
            self.graph,
            self._port_matcher,
            diagnosis,
            (self.ref.ordered, self.port.ordered),
            replay,
        )

    def _recorded(self, index: int) -> Reference:
        sample = self.ref.sample(index)
        if self.ref.model and (damaged := next((t.damage for t in sample.tensors if t.damage), None)):
            raise AlignError(f"{damaged} Record the reference again.")
        if self.ref.model and not sample.complete:
            raise AlignError(f"{self.ref.origin} is only half written. Record the reference again.")
        return Reference.of_dump(sample.tensors, self.ref.outputs, self.graph)


class _Tally:
    """Keeps of each layer its worst sample, so that memory does not grow with their number."""

    def __init__(self, comparison: Comparison) -> None:
        self.ref, self.port = comparison.ref, comparison.port
        self.graph, self.options = comparison.graph, comparison.options
        self.layers: dict[tuple[str, str | None], Layer] = {}
        self.histories: dict[tuple[str, str | None], History] = defaultdict(History)
        self.notes = dict.fromkeys(Note(note) for note in (*self.ref.notes, *self.port.notes))
        self.blind_spots: list[Note] | None = None
        self.gaps: dict[str, None] = {}
        self.outputs: dict[str, Output] = {}
        self.precision = "float32"
        self.rounding: dict[str, str] = {}
        self.samples = 0

    def add(self, index: int, sample: Sample, compared: Compared, first: Compared | None) -> None:
        self.samples += 1
        checks = [check for check in compared.checks if self.options.selects(check.names)]
        labels = {check.pair.name: check.names[0] for check in reversed(compared.checks)}
        digest = self._digest(compared)
        if self.options.exact:
            demand_equality(checks, self.options)
        replay = first.replayed.replay if first and first.replayed else None
        for check in checks:
            self._keep(check.layer(index, tuple(labels[name] for name in check.feeds if name in labels)))
            self.histories[check.names].add(check, index, digest, replay)
            self.notes.update(dict.fromkeys(check.notes))
        for entry in compared.unpaired:
            if self.options.selects([entry.tensor.name]):
                self._keep(
                    Layer(
                        layer=entry.tensor.name, ref=None, status="unchecked", detail=entry.why, sample=index
                    )
                )
        self.notes.update(dict.fromkeys(coverage.assumptions(compared)))
        spots = list(coverage.blind_spots(compared))
        self.blind_spots = [spot for spot in spots if self.blind_spots is None or spot in self.blind_spots]
        self.precision = coverage.arithmetic(compared) or self.precision
        self.rounding = (compared.replayed.rounding if compared.replayed else {}) | self.rounding
        outputs = coverage.outputs_of(compared, self.ref, self.graph)
        self._score(compared, outputs)
        if not sample.complete or (self.port.stopped and index == self.port.count - 1):
            last = f" Its last tap is {sample.tensors[-1].name}." if sample.tensors else ""
            self.gaps[
                f"The port {self.port.stopped or f'never reached the end of sample {index}'}.{last}"
            ] = None
        elif not self.options.layers:
            self.gaps.update(dict.fromkeys(coverage.missing_outputs(compared, outputs, self.port)))

    def report(self) -> Report:
        layers = tuple(self.layers.values())
        if not any(layer.ref for layer in layers):
            raise AlignError(self._nothing_compared())
        findings = tuple(filter(None, (history.conclusion() for history in self.histories.values())))
        gaps = (
            *dict.fromkeys(layer.detail for layer in layers if layer.status == "unchecked"),
            *self._other_gaps(),
        )
        passed = [
            layer.tolerance for layer in layers if layer.status in ("ok", "inherited") and layer.tolerance
        ]
        return Report(
            verdict="diverged" if findings else "incomplete" if gaps else "aligned",
            findings=findings,
            layers=layers,
            notes=(*self.notes, *integer_notes(layers, self.rounding), *(self.blind_spots or ())),
            gaps=gaps,
            outputs=tuple(self.outputs.values()),
            precision=self.precision,
            rounding=self.rounding,
            floor=max(passed, default=None),
            samples=self.samples,
            replayed=self.graph is not None,
        )

    def _keep(self, layer: Layer) -> None:
        def badness(layer: Layer) -> tuple[int, float]:
            error = layer.local or layer.accumulated
            return _SEVERITY.index(layer.status), error.rel_l2 if error else 0.0

        key = layer.layer, layer.ref
        self.layers[key] = max(self.layers.get(key, layer), layer, key=badness)

    def _digest(self, compared: Compared) -> int:
        """The same for samples with the same input."""
        if self.ref.count == 1:
            return 0
        pairs = list(compared.reference.pairs.values())
        digest = 0
        for pair in [pair for pair in pairs if pair.slot.op == INPUT] or pairs[:1]:
            digest = zlib.crc32(pair.tensor.fetch(0, pair.tensor.nbytes).data, digest)
        return digest

    def _score(self, compared: Compared, outputs: dict[str, list[str]]) -> None:
        checks = {check.pair.name: check for check in compared.checks if check.accumulated}
        for name, copies in outputs.items() if len(outputs) <= 8 else ():
            check = next((checks[copy] for copy in copies if copy in checks), None)
            if check is None or check.accumulated is None:
                continue
            old = self.outputs.get(name) or Output(ref=name, rel_l2=0.0, top1_agree=0, top1_total=0)
            agree = np.zeros(0, bool)
            shape = check.pair.shape
            classes = max(shape[1:] or shape, default=0)
            if classes > 1 and sum(size > 1 for size in shape[1:]) <= 1 and check.pair.count < 1 << 22:
                sides = (check.pair, compared.reference.pairs[check.pair.name])
                agree = np.equal(*(side.values().reshape(-1, classes).argmax(axis=1) for side in sides))
            self.outputs[name] = replace(
                old,
                rel_l2=max(old.rel_l2, check.accumulated.rel_l2),
                top1_agree=old.top1_agree + int(agree.sum()),
                top1_total=old.top1_total + agree.size,
            )

    def _other_gaps(self) -> Iterator[str]:
        yield from self.gaps
        if self.ref.count > 1 and self.ref.count != self.port.count and not self.port.stopped:
            yield (
                f"{self.ref.origin} has {self.ref.count} samples, "
                f"and {self.port.origin} has {self.port.count}."
            )

    def _nothing_compared(self) -> str:
        if self.options.layers:
            return (
                f"No layer of {self.port.origin} that pairs with the reference matches "
                f"{', '.join(self.options.layers)}."
            )
        reasons = [*(layer.detail for layer in self.layers.values()), *self.gaps]
        theirs = ", ".join(tensor.name for tensor in self.ref.sample(0).tensors[:3])
        return (
            f"Nothing in {self.port.origin} can be compared. {next(iter(reasons), '')}\n"
            f"The reference has {theirs}, ...; `align inspect {self.ref.origin}` lists them all."
        )
