"""Making a mistake at a random place, and stating the truth about it."""

import contextlib

import numpy as np

from .. import floor
from ..case import Truth
from ..mistakes.kind import Inapplicable, Made, need
from ..port.style import pick

ATTEMPTS = 25


def first_that_applies(attempt):
    for _ in range(ATTEMPTS):
        with contextlib.suppress(Inapplicable):
            return attempt()
    return None


def inject(kind, port, rng):
    """What was made, by layer. Every place gets the same random parameters."""
    places = [layer for layer in port.layers if layer.format and kind.where(layer)]
    need(places)
    seed, made = rng.integers(1 << 30), {}
    for layer in places if rng.random() < kind.everywhere else [pick(rng, places)]:
        with contextlib.suppress(Inapplicable):
            made[layer.out] = kind.make(layer, np.random.default_rng(seed), port) or Made()
    need(made)
    return made


def truth(kind, made, port, label, above_floor):
    """`above_floor` gives, for a dump, its effect as a share of the least that must be seen."""
    shares = {name: above_floor(name) for name in port.first_dumps(made)}
    need(any(shares.values()))  # as with a zero point of 0 that is ignored: no mistake at all
    values = {}
    for place, m in made.items():
        for name in port.first_dumps([place]) if m.port is not None else ():
            values.setdefault(label[name], []).append((m.port, m.reference))
    return Truth(
        kind.name,
        list(made),
        [label[name] for name, share in shares.items() if share >= 1],
        [label[name] for name, share in shares.items() if 0 < share < 1],
        floor.same_as(kind, made),
        values,
        f"up to {max(shares.values()):.3g} x the floor",
    )


def group(kind):
    return "healthy" if kind is None else "listed" if kind.listed else "unlisted"
