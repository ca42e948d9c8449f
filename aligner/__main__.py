"""The `align` process. `aligner.cli.main` is the same without the tuning that only a whole process may do."""

import atexit
import gc
import os
import sys

_COMPARING = ("compare", "bisect", "extract", "pair")
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_KEPT_BY_MALLOC = 30 << 20
"""Once it has freed a block this large, glibc reuses smaller ones instead of asking for fresh pages."""


def run() -> int:
    gc.set_threshold(200_000)  # importing makes many objects and no garbage
    codes: list[int] = []
    if sys.argv[1:2] == ["compare"]:
        atexit.register(_leave, codes)  # the first to register is the last to run
    if sys.argv[1:2] and sys.argv[1] in _COMPARING and _BLAS_THREADS not in os.environ:
        # Work is spread over tensors, not within one. The port that a command starts must not inherit this.
        os.environ[_BLAS_THREADS] = "1"
        import numpy

        del os.environ[_BLAS_THREADS]
        numpy.empty(_KEPT_BY_MALLOC, "uint8")
    from aligner.cli import main

    codes.append(main())
    gc.freeze()  # nothing is gained by collecting on the way out
    return codes[0]


def _leave(codes: list[int]) -> None:
    """Taking the interpreter apart costs a short comparison a twentieth of its time."""
    if codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(codes[0])


if __name__ == "__main__":
    sys.exit(run())
