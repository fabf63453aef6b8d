"""Calibration problems with synthetic data, hard posteriors and independent references.

A peer is a competing sampler that the benchmarks run in a separate virtual environment. Importing
this package needs only NumPy and SciPy, so that a peer's environment can import it.
"""

from . import hierarchies, label_switching, ridges, rival_modes, tails
from .problem import HardPosterior

__all__ = ["PROBLEMS", "HardPosterior"]

PROBLEMS: dict[str, HardPosterior] = (
    rival_modes.PROBLEMS
    | label_switching.PROBLEMS
    | ridges.PROBLEMS
    | tails.PROBLEMS
    | hierarchies.PROBLEMS
)
