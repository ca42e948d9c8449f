"""The site folder: the history, and the four reports of its latest run."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from aligner.nightly.database import HISTORY, transaction
from aligner.nightly.history import History
from aligner.nightly.provenance import resolve
from aligner.nightly.shards import Batch
from aligner.nightly.suite import Suite
from aligner.views.html import to_html
from aligner.views.junit import to_junit
from aligner.views.markdown import to_markdown
from aligner.views.night import Case, Night


def check(site: Path) -> None:
    """Raises AlignError now, and not after hours of work, if the history cannot be written."""
    with transaction(site / HISTORY):
        pass


def publish(suite: Suite, batch: Batch, site: Path, accept: bool = False) -> Night:
    """Add a night to the history, unless it is there already, and write its reports."""
    pins = {
        pin: resolve(suite.folder, pin) or pin for pin in {c.settings.baseline for c in suite.cases} if pin
    }
    settings = {
        c.name: replace(c.settings, baseline=pins.get(c.settings.baseline or "")) for c in suite.cases
    }
    key = batch.key + " accepted" * accept
    with transaction(site / HISTORY) as db:
        history = History(db)
        if (run := history.find_run(key)) is None:
            run = history.add_run(key, batch.run, batch.versions)
            for outcome in batch.outcomes:
                history.add_case(run, outcome, settings[outcome.name], accept)
    # The night is safe by now. This transaction only keeps two runs from mixing their files.
    with transaction(site / HISTORY) as db:
        history = History(db)
        runs = history.recent(run)
        cases = tuple(history.case(outcome, settings[outcome.name], runs) for outcome in batch.outcomes)
        night = Night(name=suite.name, cases=cases, run=run, runs=runs, versions=batch.versions)
        if run.number == max(history.runs):
            write_reports(night, site)
    return night


def for_a_part(folder: Path) -> Path:
    """Where the reports of a few cases go, so that they never replace those of a whole night."""
    return folder / "partial" if (folder / HISTORY).exists() else folder


def publish_part(suite: Suite, batch: Batch, folder: Path) -> Night:
    """Write the reports of some of a suite's cases. They are no night, so no history is read or kept."""
    cases = tuple(Case(outcome=outcome) for outcome in batch.outcomes)
    night = Night(name=suite.name, cases=cases, run=batch.run, versions=batch.versions)
    write_reports(night, folder)
    return night


def write_reports(night: Night, folder: Path) -> None:
    views = {"index.html": to_html, "junit.xml": to_junit, "summary.md": to_markdown, "report.json": _to_json}
    for name, view in views.items():
        write_whole(folder / name, view(night))


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _to_json(night: Night) -> bytes:
    cases = [
        {
            "name": case.outcome.name,
            "verdict": case.outcome.verdict,
            "error": case.outcome.error or None,
            "seconds": round(case.outcome.seconds, 3),
            "baseline": case.baseline,
            "changes": case.changes,
            "report": case.outcome.report,
        }
        for case in night.cases
    ]
    facts = {"name": night.name, "verdict": night.verdict, "run": night.run, "versions": night.versions}
    encoded = msgspec.json.encode({"format": 1, **facts, "cases": cases}, enc_hook=lambda x: x.item())
    return msgspec.json.format(encoded) + b"\n"
