"""Convergence diagnostics: R-hat, effective sample sizes (ESS) and divergences."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

# The limits that Vehtari and others (2021) recommend for four chains.
MAX_R_HAT = 1.01
MIN_ESS = 400
# The probability beyond each quantile at which the tail ESS is taken. `az.summary` uses the ends of
# its default 89% interval. The value is not read from `az.rcParams`, because a display setting must
# not change the draws that a seed gives.
TAIL_PROBABILITY = (1 - 0.89) / 2
# The number of elements of a long variable that are diagnosed for each of the four screening
# statistics of `_select_elements`.
_ELEMENTS_PER_STATISTIC = 5
_MAX_DIAGNOSED_ELEMENT_COUNT = 4 * _ELEMENTS_PER_STATISTIC
# The number of consecutive blocks into which `_select_elements` splits each chain.
_SCREENING_BLOCK_COUNT = 20


@dataclass(frozen=True)
class WorstValue:
    """The worst value of a diagnostic, and the name of the variable that has it."""

    value: float
    variable: str


@dataclass(frozen=True)
class Diagnostics:
    """The worst value of each diagnostic, and any problems that the sampler or the audit found."""

    r_hat: WorstValue
    ess_bulk: WorstValue
    ess_tail: WorstValue
    divergence_count: int
    diagnostic_message: str = ""
    audit_message: str = ""

    @property
    def ess(self) -> float:
        return min(self.ess_bulk.value, self.ess_tail.value)

    @property
    def has_mixed(self) -> bool:
        return self.r_hat.value <= MAX_R_HAT and self.ess >= MIN_ESS

    @property
    def problems(self) -> list[str]:
        """A description of each failed criterion. The draws have converged if there is none."""
        problems = []
        if self.r_hat.value > MAX_R_HAT:
            problems.append(
                f"R-hat of {self.r_hat.variable} is {self.r_hat.value:.3f}, above {MAX_R_HAT}"
            )
        for kind, ess in (("bulk", self.ess_bulk), ("tail", self.ess_tail)):
            if ess.value < MIN_ESS:
                problems.append(f"{kind} ESS of {ess.variable} is {ess.value:.0f}, below {MIN_ESS}")
        if self.divergence_count:
            problems.append(f"{self.divergence_count} transitions diverged")
        return problems + [text for text in (self.diagnostic_message, self.audit_message) if text]


def diagnose_draws(
    draws: Mapping[str, np.ndarray],
    free_names: set[str],
    divergence_count: int = 0,
    diagnostic_message: str = "",
) -> Diagnostics:
    """Return the worst R-hat and ESS of `draws`, whose arrays are over (chain, draw, ...).

    A constant element is skipped, unless its variable is in `free_names`, the sampled variables.
    It then counts as unconverged.
    """
    names = []
    parts = []
    for name, values in draws.items():
        flat_values = values.reshape(*values.shape[:2], -1)
        selected = flat_values[:, :, _select_elements(flat_values)].transpose(2, 0, 1).astype(float)
        if name not in free_names:
            selected = selected[np.ptp(selected, axis=(1, 2)) > 0]
        names += [name] * len(selected)
        parts.append(selected)
    series = np.concatenate(parts)
    element_count, chain_count, draw_count = series.shape
    r_hat_series = series
    if chain_count == 1:  # R-hat needs two chains, so it compares the halves of a single one.
        r_hat_series = series[:, 0, : draw_count // 2 * 2].reshape(element_count, 2, -1)
    is_defined = np.zeros(element_count, dtype=bool)
    if r_hat_series.shape[2] >= 4:
        is_defined = np.ptp(r_hat_series, axis=(1, 2)) > 0
    r_hat, bulk_ess, tail_ess = np.full((3, element_count), np.nan)
    if is_defined.any():
        defined_series = series[is_defined]
        with np.errstate(all="ignore"):
            r_hat[is_defined] = array_stats.rhat(r_hat_series[is_defined])
            bulk_ess[is_defined] = array_stats.ess(defined_series, method="bulk")
            tail_ess[is_defined] = array_stats.ess(
                defined_series, method="tail", prob=TAIL_PROBABILITY
            )
    r_hat = np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf)
    bulk_ess = np.nan_to_num(bulk_ess)
    tail_ess = np.nan_to_num(tail_ess)
    return Diagnostics(
        WorstValue(float(r_hat.max()), names[r_hat.argmax()]),
        WorstValue(float(bulk_ess.min()), names[bulk_ess.argmin()]),
        WorstValue(float(tail_ess.min()), names[tail_ess.argmin()]),
        divergence_count,
        diagnostic_message,
    )


def _select_elements(values: np.ndarray) -> np.ndarray:
    """Return the indices of the elements whose location or spread mixes worst.

    ArviZ ranks every series, which for thousands of experiments takes longer than sampling. So
    elements are screened by the variance of their means over blocks and over half chains.
    """
    chain_count, draw_count, element_count = values.shape
    block_length = draw_count // _SCREENING_BLOCK_COUNT
    if element_count <= _MAX_DIAGNOSED_ELEMENT_COUNT or not block_length:
        return np.arange(min(element_count, _MAX_DIAGNOSED_ELEMENT_COUNT))
    used_count = _SCREENING_BLOCK_COUNT * block_length
    indices = []
    with np.errstate(all="ignore"):
        deviations = values[:, :used_count] - values.mean(axis=(0, 1))
        # The second pass is on the absolute deviations, which screens the spread.
        for _ in range(2):
            block_means = deviations.reshape(chain_count, -1, block_length, element_count).mean(2)
            half_means = block_means.reshape(chain_count, 2, -1, element_count).mean(axis=2)
            variance = np.einsum("cde,cde->e", deviations, deviations) / (chain_count * used_count)
            variance -= block_means.mean(axis=(0, 1)) ** 2
            for means in (block_means, half_means):
                score = np.nan_to_num(means.var(axis=(0, 1)) / variance, nan=np.inf)
                indices += np.argsort(-score)[:_ELEMENTS_PER_STATISTIC].tolist()
            np.abs(deviations, out=deviations)
    return np.unique(indices)
