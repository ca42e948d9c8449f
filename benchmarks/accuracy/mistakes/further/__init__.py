"""Further unlisted kinds, for which no hypothesis was written."""

from . import arithmetic, buffers, constants, exports, formulas, hardware, pixels, windows

__all__ = ["arithmetic", "buffers", "constants", "exports", "formulas", "hardware", "pixels", "windows"]
