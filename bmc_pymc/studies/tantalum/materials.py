"""Materials on Vinet isentropes, and their polynomial approximations for the wave code.

An isentrope is a material's pressure as a function of strain at constant entropy, and Vinet's
formula for it is in `Material.compute_pressure`. The window is the transparent material behind the
sample, through which a laser measures the velocity of their interface.

Units are GPa, g/cm³, µm and ns, so speeds are in km/s. Strain is `1 - V / V0`. Stress and strain
are positive in compression.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev, polynomial
from scipy.optimize import brentq

type Array = np.ndarray

STRAIN_RANGE = (-0.05, 0.65)  # The domain of the polynomials.
# The number of coefficients in a material's pressure-strain polynomial. It keeps the relative error
# of the pressure below 1e-5.
TERM_COUNT = 14
# The degree of the Chebyshev interpolant of the window's wave speed as a function of strain. The
# result that uses it is cached, so a degree with negligible error costs little.
_WAVE_SPEED_DEGREE = 40
# The degree of the window's pressure-velocity polynomial. It is a least-squares fit, with fewer
# coefficients than there are `_STRAIN_NODES`.
_WINDOW_DEGREE = 10
# The strains at which both polynomials are fitted. Chebyshev nodes give a nearly uniform error. The
# nodes are fixed, so the coefficients are smooth in a material's `density`, `B0` and `B0_prime`.
_STRAIN_NODES = np.interp(chebyshev.chebpts1(TERM_COUNT), (-1, 1), STRAIN_RANGE)


@dataclass(frozen=True)
class Strength:
    """Von Mises plasticity, with the flow stress `yield_stress + hardening * plastic strain`.

    The flow stress and the shear modulus both grow by the factor `1 + stiffening * pressure`.
    """

    shear_modulus: float
    yield_stress: float
    hardening: float = 0.0
    stiffening: float = 0.0


@dataclass(frozen=True)
class Material:
    """A material on a Vinet isentrope. Without `strength` it is a fluid.

    `B0` is the bulk modulus at zero pressure, and `B0_prime` its derivative in pressure.
    """

    density: float
    B0: float
    B0_prime: float
    strength: Strength | None = None

    def __post_init__(self) -> None:
        if not (self.density > 0 and self.B0 > 0 and self.B0_prime > 1):
            raise ValueError(f"Got {self}; density and B0 must be positive, and B0_prime above 1.")

    def compute_pressure(self, strain: Any) -> Any:
        """Return `3 B0 (1 - x) / x² exp(1.5 (B0′ - 1)(1 - x))`, with `x³ = 1 - strain`."""
        x = np.cbrt(1 - strain)
        return 3 * self.B0 * (1 - x) / x**2 * np.exp(1.5 * (self.B0_prime - 1) * (1 - x))

    def compute_wave_speed(self, strain: Any) -> Any:
        """Return the Lagrangian speed of the fastest wave, which is elastic in a solid."""
        x = np.cbrt(1 - strain)
        eta = 1.5 * (self.B0_prime - 1)
        modulus = self.B0 * (2 - x + eta * x * (1 - x)) / x**2 * np.exp(eta * (1 - x))
        if self.strength:
            stiffening_factor = 1 + self.strength.stiffening * self.compute_pressure(strain)
            modulus += 4 / 3 * self.strength.shear_modulus * stiffening_factor
        return np.sqrt(modulus / (self.density * (1 - strain)))

    def compute_strain(self, pressure: float) -> float:
        """Invert `compute_pressure` on `STRAIN_RANGE`."""
        min_pressure, max_pressure = self.compute_pressure(np.array(STRAIN_RANGE))
        if not min_pressure <= pressure <= max_pressure:
            raise ValueError(
                f"pressure is {pressure:g} GPa, but {self} is valid "
                f"from {min_pressure:.0f} to {max_pressure:.0f} GPa"
            )
        return brentq(lambda strain: self.compute_pressure(strain) - pressure, *STRAIN_RANGE)


@lru_cache(maxsize=16)
def fit_pressure_strain_polynomial(material: Material) -> tuple[float, ...]:
    """Return the coefficients of `pressure / strain`, a form that is exact at zero strain."""
    vandermonde = polynomial.polyvander(_STRAIN_NODES, TERM_COUNT - 1)
    secant_moduli = material.compute_pressure(_STRAIN_NODES) / _STRAIN_NODES
    return tuple(np.linalg.solve(vandermonde, secant_moduli).tolist())


@lru_cache(maxsize=16)
def fit_pressure_velocity_polynomial(material: Material) -> tuple[float, ...]:
    """Return the coefficients of `pressure / u` in powers of the particle velocity `u`.

    `material` is the window. The relation is that of a simple wave (one that travels in a single
    direction) that propagates into material at rest.
    """
    if material.strength:
        raise ValueError(f"Got {material}; a window must have no strength.")
    speed = Chebyshev.interpolate(
        material.compute_wave_speed, _WAVE_SPEED_DEGREE, domain=STRAIN_RANGE
    )
    u = speed.integ(lbnd=0)(_STRAIN_NODES)
    impedances = material.compute_pressure(_STRAIN_NODES) / u
    return tuple(polynomial.polyfit(u, impedances, _WINDOW_DEGREE).tolist())


# These properties are assumed, not measured: round values typical of these materials.
ALUMINIUM = Material(density=2.70, B0=73.0, B0_prime=4.5)
LITHIUM_FLUORIDE = Material(density=2.64, B0=66.0, B0_prime=4.7)
TANTALUM = Material(density=16.65, B0=191.0, B0_prime=3.8)
TANTALUM_STRENGTH = Strength(shear_modulus=69.0, yield_stress=1.5, hardening=2.0, stiffening=0.012)
