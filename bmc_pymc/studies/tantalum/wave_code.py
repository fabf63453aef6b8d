"""A one-dimensional Lagrangian wave code: a pressure drives a stack of layers against a window.

The window is the transparent material behind the last layer, through which a laser measures the
velocity of their interface.

The scheme is the staggered leapfrog, of second order: strain and stress in cells at whole steps,
velocity on nodes at half steps. The window needs no cells. A semi-infinite one carries only an
outgoing simple wave, so its pressure is a known function of the last node's velocity.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
from scipy.interpolate import CubicSpline

from bmc_pymc.backend.compiler import compile_kernel
from bmc_pymc.studies.tantalum.materials import (
    TERM_COUNT,
    Material,
    Strength,
    fit_pressure_strain_polynomial,
    fit_pressure_velocity_polynomial,
)

type Array = np.ndarray

# The time step as a fraction of the stability limit.
COURANT_NUMBER = 0.9
# The artificial viscosity is quadratic: of second order in a ramp, and significant only in a shock.
VISCOSITY_COEFFICIENT = 2.0
# The number of time steps after the last output time. They keep the end condition of the spline
# that interpolates the velocity from affecting the output.
EXTRA_STEP_COUNT = 16

_NO_STRENGTH = Strength(shear_modulus=0.0, yield_stress=0.0)

jit = partial(compile_kernel, fastmath={"contract"})


@dataclass(frozen=True)
class Layer:
    """A slab of one material, divided into cells of equal width."""

    material: Material
    thickness: float  # µm
    cell_count: int

    def __post_init__(self) -> None:
        if not (self.thickness > 0 and self.cell_count >= 1):
            raise ValueError(f"Got {self}; the thickness and the cell count must be positive.")

    @property
    def cell_width(self) -> float:
        return self.thickness / self.cell_count


def simulate_interface_velocity(
    time: Array,
    drive: Callable[[Array], Array],
    layers: Sequence[Layer],
    window: Material,
    max_pressure: float,
) -> Array:
    """Return the velocity (m/s) of the window's face at each time (ns), from rest at time zero.

    `drive` gives the pressure (GPa) on the first layer. `max_pressure` bounds the pressure in every
    layer and sets one time step for the whole run, which keeps the result smooth in the layers'
    thicknesses and material properties.
    """
    time = np.asarray(time, dtype=float)
    if not np.isfinite(time).all():
        raise ValueError(f"time must be finite, but has {time[~np.isfinite(time)][0]}")
    time_step = _compute_stable_time_step(layers, max_pressure)
    step_times = time_step * np.arange(int(time.max(initial=0.0) / time_step) + EXTRA_STEP_COUNT)
    cell_counts = [layer.cell_count for layer in layers]
    materials = [layer.material for layer in layers]
    strengths = [astuple(material.strength or _NO_STRENGTH) for material in materials]
    interface_velocities = _integrate_leapfrog(
        drive(step_times),
        time_step,
        np.cumsum([0, *cell_counts]),
        np.array([layer.cell_width for layer in layers]),
        np.array([material.density for material in materials], dtype=float),
        np.array([fit_pressure_strain_polynomial(material) for material in materials]),
        np.array(strengths, dtype=float),
        fit_pressure_velocity_polynomial(window),
    )
    if not np.isfinite(interface_velocities).all():
        raise FloatingPointError(
            f"the solution is unstable, probably because the pressure exceeds "
            f"max_pressure={max_pressure:g} GPa in {layers}"
        )
    return np.where(
        time > 0, 1e3 * CubicSpline(step_times + time_step / 2, interface_velocities)(time), 0.0
    )


def _compute_stable_time_step(layers: Sequence[Layer], max_pressure: float) -> float:
    """Return a time step (ns) that meets the Courant condition in every layer."""
    crossing_rates = [
        layer.material.compute_wave_speed(layer.material.compute_strain(max_pressure))
        / layer.cell_width
        for layer in layers
    ]
    # The 16-norm is a smooth upper bound of the maximum.
    return COURANT_NUMBER / float(np.linalg.norm(crossing_rates, 16))


@jit
def _integrate_leapfrog(
    drive_pressures: Array,
    time_step: float,
    layer_offsets: Array,
    cell_widths: Array,
    densities: Array,
    isentropes: Array,
    strengths: Array,
    window_coefficients: tuple[float, ...],
) -> Array:
    """Take one leapfrog step for each drive pressure, and return the last node's velocities.

    Layer `k` has the cells from `layer_offsets[k]` up to `layer_offsets[k + 1]`. Row `k` of
    `isentropes` has its polynomial coefficients, and of `strengths` the fields of its `Strength`.
    `u` is the velocity of each node, in km/s.
    """
    cell_count = layer_offsets[-1]
    node_mass = np.zeros(cell_count + 1)
    for k in range(len(cell_widths)):
        start, stop = layer_offsets[k], layer_offsets[k + 1]
        node_mass[start:stop] += 0.5 * densities[k] * cell_widths[k]
        node_mass[start + 1 : stop + 1] += 0.5 * densities[k] * cell_widths[k]
    step_over_mass = time_step / node_mass
    u = np.zeros(cell_count + 1)
    # The stress on the left of each node, so element 0 is the drive pressure.
    stress = np.zeros(cell_count + 1)
    strain = np.zeros(cell_count)
    deviator = np.zeros(cell_count)
    plastic_strain = np.zeros(cell_count)
    interface_velocities = np.empty(len(drive_pressures))
    for n in range(len(drive_pressures)):
        stress[0] = drive_pressures[n]
        for i in range(cell_count):
            u[i] += step_over_mass[i] * (stress[i] - stress[i + 1])
        # The window's pressure is taken at the mean of the old and new velocities.
        pressure, impedance = _compute_window_pressure(window_coefficients, u[cell_count])
        u[cell_count] += (stress[cell_count] - pressure) / (
            1.0 / step_over_mass[cell_count] + 0.5 * impedance
        )
        interface_velocities[n] = u[cell_count]
        for k in range(len(cell_widths)):
            start, stop = layer_offsets[k], layer_offsets[k + 1]
            step_over_width = time_step / cell_widths[k]
            layer_u = u[start : stop + 1]
            layer_stress = stress[start + 1 : stop + 1]
            layer_strain = strain[start:stop]
            _update_strain_and_pressure(
                layer_u, step_over_width, isentropes[k], layer_strain, layer_stress
            )
            shear_modulus = strengths[k, 0]
            if shear_modulus > 0:
                _add_deviatoric_stress(
                    layer_u,
                    step_over_width,
                    strengths[k],
                    layer_strain,
                    deviator[start:stop],
                    plastic_strain[start:stop],
                    layer_stress,
                )
            _add_viscous_stress(layer_u, VISCOSITY_COEFFICIENT * densities[k], layer_stress)
    return interface_velocities


@jit
def _compute_window_pressure(coefficients: tuple[float, ...], u: float) -> tuple[float, float]:
    """Return the window's pressure and its derivative in the velocity `u`, by Horner's rule."""
    polynomial = derivative = 0.0
    for j in range(len(coefficients) - 1, -1, -1):
        derivative = derivative * u + polynomial
        polynomial = polynomial * u + coefficients[j]
    return polynomial * u, derivative * u + polynomial


@jit
def _update_strain_and_pressure(
    u: Array, step_over_width: float, isentrope: Array, strain: Array, stress: Array
) -> None:
    """Advance the strain by one step, and set the stress to the pressure."""
    for i in range(len(strain)):
        new_strain = strain[i] + step_over_width * (u[i] - u[i + 1])
        polynomial = 0.0
        # Horner's rule. A constant trip count is unrolled, so the outer loop can use SIMD.
        for j in range(TERM_COUNT):
            polynomial = polynomial * new_strain + isentrope[TERM_COUNT - 1 - j]
        strain[i] = new_strain
        stress[i] = polynomial * new_strain


@jit
def _add_deviatoric_stress(
    u: Array,
    step_over_width: float,
    strength: Array,
    strain: Array,
    deviator: Array,
    plastic_strain: Array,
    stress: Array,
) -> None:
    """Add the deviatoric stress: an elastic trial, then a return to the yield surface."""
    shear_modulus, yield_stress, hardening, stiffening = strength
    for i in range(len(strain)):
        strain_increment = step_over_width * (u[i] - u[i + 1])
        stiffening_factor = 1.0 + stiffening * stress[i]
        true_strain_increment = strain_increment / (1.0 - strain[i] + 0.5 * strain_increment)
        trial_deviator = (
            deviator[i] + 4 / 3 * shear_modulus * stiffening_factor * true_strain_increment
        )
        overstress = (
            1.5 * abs(trial_deviator) / stiffening_factor
            - yield_stress
            - hardening * plastic_strain[i]
        )
        plastic_increment = max(overstress, 0.0) / (3.0 * shear_modulus + hardening)
        plastic_strain[i] += plastic_increment
        deviator[i] = trial_deviator - np.copysign(
            2.0 * shear_modulus * stiffening_factor * plastic_increment, trial_deviator
        )
        stress[i] += deviator[i]


@jit
def _add_viscous_stress(u: Array, viscosity: float, stress: Array) -> None:
    """Add the quadratic artificial viscosity to the stress of the cells that are compressing."""
    for i in range(len(stress)):
        stress[i] += viscosity * max(u[i] - u[i + 1], 0.0) ** 2
