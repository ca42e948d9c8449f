"""A port of a sequence model: its program in one style, and its runs."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from types import SimpleNamespace

import numpy as np

from ..port import runner
from ..port.style import FloatStyle, pick, rounded
from . import zoo
from .kernels import KERNELS
from .programs import Program

INSIDE_ATTENTION = ("scores", "softmax")


@dataclass(frozen=True)
class Style(FloatStyle):
    sums: str = "rows"
    """A product per token (rows), one for all tokens (gemm), or plain loops (sequential)."""
    by_token: bool = False
    """Each token is one sample, which holds that position's slice of every tensor."""
    dump_scores: bool = False
    """The masked scores and their softmax are stored and dumped too."""
    token_major: bool = False
    """Tensors with heads are dumped token by token, although the reference has them head by head."""

    @classmethod
    def random(cls, rng, narrow, decodes, **fixed):
        """`narrow` is the chance of 16-bit numbers. Only a model that `decodes` can run token by token."""
        odds = {"wide_ends": 0.4, "dump_input": 0.4, "index": 0.5, "batch_axis": 0.5, "widen": 0.3}
        odds |= {"by_token": 0.4 * decodes, "dump_scores": 0.4, "token_major": 0.25}
        drawn = {name: bool(rng.random() < chance) for name, chance in odds.items()}
        if rng.random() < narrow:
            drawn |= {"weights": "bfloat16", "storage": pick(rng, ["bfloat16"] * 3 + ["float32"])}
        drawn |= {
            "sums": pick(rng, ["rows", "gemm", "sequential"]),
            "container": pick(rng, ["dict", "npy", "bin"]),
            "samples": 2 if rng.random() < 0.1 else 1,
        }
        style = cls(**drawn | fixed)
        if style.by_token:
            style = replace(style, samples=1, dump_scores=False)
        return replace(style, container="dict") if style.by_token or style.samples > 1 else style


@dataclass
class Run:
    style: Style
    feed: dict
    previous: "Run | None" = None
    values: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)


@lru_cache(4)
def _steps(architecture, dtype):
    program = Program({key: rounded(x, dtype) for key, x in zoo.checkpoint(architecture).items()})
    zoo.PROGRAMS[architecture](program)
    return program.steps


class Port(runner.Port):
    """Runs step by step over all tokens. In a causal model that gives the numbers that decoding gives."""

    def __init__(self, model, style, named=None):
        """`named` holds the steps whose output the reference has too: no other can be dumped."""
        self.model, self.style, self.named = model, style, named
        shared = _steps(zoo.architecture(model), style.weights)
        self.steps = [replace(step, p=SimpleNamespace(**vars(step.p))) for step in shared]
        self.by_name = {step.out: step for step in self.steps}
        for step in self.steps:
            step.sources = [self.by_name[name] for name in step.inputs]
        self.dumped = [s.out for s in self.steps if self._tapped(s) and (named is None or s.out in named)]

    def run(self, feeds):
        runs = []
        for feed in feeds:
            run = Run(self.style, feed, runs[-1] if runs else None)
            for step in self.steps:
                run.values[step.out] = self._call(step, run, [run.values[name] for name in step.inputs])
            runs.append(run)
        return runs

    def recompute(self, name, other):
        run, dtype = replace(other, style=self.style), np.float64 if self.style.exact else np.float32

        @cache
        def value(step):
            if step.out in self.dumped and step.out != name:
                return other.values[step.out].astype(dtype)
            return self._call(step, run, [value(self.by_name[source]) for source in step.inputs])

        sys.setrecursionlimit(max(sys.getrecursionlimit(), 10 * len(self.by_name)))
        return value(self.by_name[name])

    def storage(self, name):
        step = self.by_name[name]
        wide = self.style.wide_ends and (step.op == "input" or step is self.steps[-1])
        return "float32" if wide or self._in_registers(step) else self.style.storage

    def _in_registers(self, step):
        return step.op in INSIDE_ATTENTION and step is not self.steps[-1] and not self.style.dump_scores

    def _tapped(self, step):
        if step.op == "input":
            return self.style.dump_input
        inner = {"layers": not self._in_registers(step), "blocks": step.ends_block, "logits": False}
        return inner[self.style.density] or step is self.steps[-1]

    def _call(self, step, run, inputs):
        with np.errstate(all="ignore"):
            y = step.kernel(run, *inputs) if step.kernel else KERNELS[step.op](step.p, run, *inputs)
            return rounded(y.astype(np.float64 if self.style.exact else np.float32), self.storage(step.out))
