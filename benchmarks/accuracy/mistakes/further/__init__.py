"""Further unlisted kinds, written without sight of the diagnosis."""

from . import arithmetic, buffers, constants, windows

__all__ = ["arithmetic", "buffers", "constants", "windows"]
