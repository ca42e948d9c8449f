"""Settling the scales of a fixed-point port, also where a fault keeps one from fitting.

A wrong scale in one layer can pass for a mistake in the next. So a beam search takes the scales that
leave the fewest mistakes in the whole port.
"""

from __future__ import annotations

from collections.abc import Sequence

from aligner.engine.scale_choices import Account, Habit, Layer
from aligner.engine.scene import Scene
from aligner.judge.scales import is_binary
from aligner.pairing.pair import Pair

_WIDTH = 5  # accounts
_MARGIN, _CLOSE = 1.8, 0.6  # behind the best, for an account to be kept, and to be tried under mistakes
_REACH = 4  # dumps before the first misfit, whose fitted scales it puts in doubt


def with_scales(scene: Scene, pairs: Sequence[Pair]) -> list[Pair]:
    """In order, since each fit needs the layers before it."""
    if not any(pair.fixed_point for pair in pairs):
        return list(pairs)
    accounts = _greedy(scene, pairs, Habit())
    habit = Habit.of(accounts[-1])
    if habit.binary and not all(is_binary(p.grid) for p in accounts[-1].pairs if p.scaling and p.grid):
        accounts = _greedy(scene, pairs, habit)
    best = accounts[-1]
    if misfits := [index for index, pair in enumerate(best.pairs) if pair.scaling == "guessed"]:
        best = _search(scene, pairs, accounts[max(misfits[0] - _REACH, 0)], habit)
    scene.replay = best.replay
    return list(best.pairs)


def _greedy(scene: Scene, pairs: Sequence[Pair], habit: Habit) -> list[Account]:
    accounts = [Account(scene.replay)]
    for bare in pairs:
        accounts.append(accounts[-1].taking(bare, Layer(scene, accounts[-1], bare, habit).fit))
    return accounts


def _search(scene: Scene, pairs: Sequence[Pair], start: Account, habit: Habit) -> Account:
    replay, order = scene.replay, {pair.name: index for index, pair in enumerate(pairs)}
    readers = (replay.graph.next_known(replay.placed, pair.name) for pair in pairs)
    needed_until = [max((order.get(name, 0) for name in names), default=0) for names in readers]
    beam = [start]
    for index, bare in list(enumerate(pairs))[len(start.pairs) :]:
        layers = [Layer(scene, account, bare, habit) for account in beam]
        children = [child for layer in layers for child in layer.choices()]
        close = [layer for layer in layers if layer.account.cost < beam[0].cost + _CLOSE]
        doubtful = [layer for layer in close if layer.doubtful]
        searched = close[0] if len(doubtful) == len(close) else None
        children += filter(None, (layer.under_a_mistake(anew=layer is searched) for layer in doubtful))
        children.sort(key=lambda child: child.cost)
        kept: dict[object, Account] = {}
        for child in (child for child in children if child.cost < children[0].cost + _MARGIN):
            open_ = (pair for pair, until in zip(child.pairs, needed_until, strict=False) if until > index)
            kept.setdefault((child.causes, *((pair.scale, pair.axes) for pair in open_)), child)
        beam = list(kept.values())[:_WIDTH]
    return beam[0]
