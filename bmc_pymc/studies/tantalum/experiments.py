"""Nine synthetic ramp-compression shots on tantalum: their design, priors, truth and errors.

A shot is one experiment. A rising pulse of magnetic pressure (the drive) compresses an aluminium
electrode, a tantalum sample, and a transparent lithium fluoride window behind the sample. The
readings are the velocity of the sample-window interface over time. The calibrated parameters are
tantalum's bulk modulus `B0` and its pressure derivative `B0_prime`. The "missing physics" is the
tantalum's strength, which the synthetic data can include and the calibrated simulator omits.

The poster by Rumsey et al. gives the layout and the list of inputs but no values, so every number
here is assumed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bmc_pymc.studies.tantalum.materials import (
    ALUMINIUM,
    LITHIUM_FLUORIDE,
    TANTALUM,
    TANTALUM_STRENGTH,
    Material,
)
from bmc_pymc.studies.tantalum.wave_code import Layer, simulate_interface_velocity

type Array = np.ndarray

TRUTH = {"B0": TANTALUM.B0, "B0_prime": TANTALUM.B0_prime}
# The bounds of uniform priors.
PRIORS = {"B0": (155.0, 215.0), "B0_prime": (2.9, 4.9)}
# The mean and sd of normal priors. All shots share the tantalum's density (g/cm³). The others vary
# by shot: a factor on the magnetic field, and the errors (µm) in two layers' thicknesses.
NUISANCE = {
    "density": (TANTALUM.density, 0.05),
    "scale": (1.0, 0.004),
    "electrode": (0.0, 1.5),
    "sample": (0.0, 1.5),
}
TIME_ERROR = 0.5  # The sd of the error in each reading's time, in ns.

READING_COUNT = 200
FOOT_PRESSURE = 6.0  # GPa. Above it the ramp grows exponentially.
# The time for sound to cross an uncompressed cell. Equal times match the meshes of the layers.
CELL_TRANSIT_NS = 2.0
# Reflection from the tantalum raises the pressure above the drive's, by less than this factor.
MAX_PRESSURE_RATIO = 1.6


@dataclass(frozen=True)
class Shot:
    """One synthetic experiment, in GPa, ns, µm and m/s.

    `record` is the start and end time of the readings, and `noise` is the sd of their error.
    """

    label: str
    peak_pressure: float
    rise_time: float
    electrode_thickness: float
    sample_thickness: float
    record: tuple[float, float]
    noise: float

    @property
    def times(self) -> Array:
        return np.linspace(*self.record, READING_COUNT)

    def compute_drive_pressure(self, time: Array) -> Array:
        """Return the magnetic pressure at the nominal field: a pulse that peaks at `rise_time`."""
        pulse = np.sin(np.pi / 2 * np.clip(time / self.rise_time, 0, 2)) ** 2
        # A ramp steepens fastest at low pressure, so a higher peak needs a slower initial rise.
        growth_rate = np.log1p(self.peak_pressure / FOOT_PRESSURE)
        return FOOT_PRESSURE * np.expm1(growth_rate * pulse)

    def velocity(
        self,
        time: Array,
        B0: float,
        B0_prime: float,
        density: float,
        scale: float,
        electrode: float,
        sample: float,
        *,
        refinement: float = 1,
        missing_physics: bool = False,
    ) -> Array:
        """Simulate the velocity (m/s) of the tantalum-window interface at each time (ns).

        `scale` multiplies the field. `electrode` and `sample` are errors (µm) in the thicknesses.
        `refinement` multiplies the cell counts, and `missing_physics` gives the tantalum strength.
        """
        strength = TANTALUM_STRENGTH if missing_physics else None
        tantalum = Material(float(density), float(B0), float(B0_prime), strength)
        # Cell counts depend only on the nominal design, so the velocity is continuous in the
        # thickness errors and the material properties.
        electrode_cell_count = round(refinement * _count_cells(ALUMINIUM, self.electrode_thickness))
        sample_cell_count = round(refinement * _count_cells(TANTALUM, self.sample_thickness))
        layers = (
            Layer(ALUMINIUM, self.electrode_thickness + electrode, electrode_cell_count),
            Layer(tantalum, self.sample_thickness + sample, sample_cell_count),
        )
        max_pressure = MAX_PRESSURE_RATIO * scale**2 * self.peak_pressure
        return simulate_interface_velocity(
            time,
            lambda t: scale**2 * self.compute_drive_pressure(t),
            layers,
            LITHIUM_FLUORIDE,
            max_pressure,
        )


def _count_cells(material: Material, thickness: float) -> int:
    return round(thickness / material.compute_wave_speed(0.0) / CELL_TRANSIT_NS)


# Each record includes the peak velocity, and ends before a shock forms anywhere in the window.
SHOTS = (
    Shot("S1", 25, 550, 600, 700, record=(280, 940), noise=3.5),
    Shot("S2", 30, 600, 700, 800, record=(330, 1000), noise=4.0),
    Shot("S3", 35, 650, 500, 900, record=(310, 1080), noise=4.5),
    Shot("S4", 40, 700, 650, 750, record=(300, 1150), noise=5.5),
    Shot("S5", 45, 800, 700, 1000, record=(370, 1280), noise=6.0),
    Shot("S6", 50, 850, 550, 850, record=(310, 1420), noise=7.0),
    Shot("S7", 60, 950, 650, 950, record=(350, 1490), noise=8.5),
    Shot("S8", 70, 1000, 500, 800, record=(290, 1480), noise=10.5),
    Shot("S9", 80, 1100, 600, 900, record=(330, 1560), noise=11.5),
)


def synthetic_campaign(
    seed: int | None, missing_physics: bool = True
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return synthetic readings of every shot, and 28 true nuisance values from their priors.

    The table has the columns `shot`, `time`, the velocity `v` and its noise sd `v_sd`. Of the
    nuisance values, `density` is a float and the others are arrays in the order of `SHOTS`. Each
    reading's time has a normal error of sd `TIME_ERROR`, which `v_sd` does not include.
    A seed gives the same nuisance values and errors with and without the missing physics.
    """
    rng = np.random.default_rng(seed)
    density = rng.normal(*NUISANCE["density"])
    shot_values = {
        name: rng.normal(*NUISANCE[name], len(SHOTS)) for name in NUISANCE if name != "density"
    }
    tables = []
    for shot_index, shot in enumerate(SHOTS):
        inputs = (
            TRUTH
            | {"density": density}
            | {name: values[shot_index] for name, values in shot_values.items()}
        )
        true_times = rng.normal(shot.times, TIME_ERROR)
        true_velocity = shot.velocity(true_times, **inputs, missing_physics=missing_physics)
        readings = {
            "time": shot.times,
            "v": rng.normal(true_velocity, shot.noise),
            "v_sd": shot.noise,
        }
        tables.append(pd.DataFrame({"shot": shot.label, **readings}))
    return pd.concat(tables, ignore_index=True), {"density": density, **shot_values}
