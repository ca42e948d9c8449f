"""The mistakes that can be made in the port. Importing a family's module adds its kinds to `KINDS`."""

from . import (
    activation,
    dump,
    further,
    inputs,
    layout,
    memory,
    norm,
    padding,
    precision,
    residual,
    weights,
    window,
)
from .kind import KINDS

__all__ = [
    "KINDS",
    "activation",
    "dump",
    "further",
    "inputs",
    "layout",
    "memory",
    "norm",
    "padding",
    "precision",
    "residual",
    "weights",
    "window",
]
