"""What an audit found, and the evidence that later audits and samplers start from."""

from dataclasses import dataclass

from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.search.newton import LaplaceApproximation


@dataclass(frozen=True)
class MissedMass:
    """Mass that some chains have missed.

    Attributes
    ----------
    proposal
        A proposal that covers the missed mass. Every later audit draws from this proposal, so that
        it cannot overlook the same mass by chance.
    modes
        The modes that the audits found and the search did not.
    failure_count
        The number of audits that the current sampler has failed.
    """

    proposal: Proposal
    modes: list[LaplaceApproximation]
    failure_count: int = 1


@dataclass(frozen=True)
class AuditResult:
    """The outcome of one audit.

    Attributes
    ----------
    point_count, effective_size
        The number of evaluations, and the effective size of their importance weights.
    excess_probability
        The largest amount by which a region's estimated probability exceeds its share of draws.
    detection_limit
        The probability that a region without any draw can have, without failing the audit. It is 1
        if the importance sample was too imprecise to detect anything.
    message, missed_mass
        If the draws failed the audit, the reason and the evidence.
    """

    point_count: int
    effective_size: float
    excess_probability: float
    detection_limit: float
    message: str = ""
    missed_mass: MissedMass | None = None

    @property
    def attrs(self) -> dict[str, int | float | str]:
        """The attributes that the result's posterior records."""
        return {
            "audit_points": self.point_count,
            "audit_ess": self.effective_size,
            "audit_excess": self.excess_probability,
            "audit_detection_limit": self.detection_limit,
        }
