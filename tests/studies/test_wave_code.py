"""The wave code against closed forms, and the synthetic shots. `pytest -s` prints the errors.

`bmc_pymc.studies.tantalum.experiments` defines the terms shot, drive, window and missing physics.
"""

import itertools
import pickle
import time
from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import least_squares
from scipy.special import betainc

from bmc_pymc.studies.tantalum.experiments import (
    NUISANCE,
    PRIORS,
    SHOTS,
    TIME_ERROR,
    TRUTH,
    synthetic_campaign,
)
from bmc_pymc.studies.tantalum.materials import (
    ALUMINIUM,
    LITHIUM_FLUORIDE,
    TANTALUM,
    Strength,
    fit_pressure_strain_polynomial,
)
from bmc_pymc.studies.tantalum.wave_code import Layer, simulate_interface_velocity

NOMINAL_INPUTS = TRUTH | {name: mean for name, (mean, _) in NUISANCE.items()}
INPUT_BOUNDS = PRIORS | {
    name: (mean - 4 * sd, mean + 4 * sd) for name, (mean, sd) in NUISANCE.items()
}
# Every corner of B0 and B0', with the nuisance values all at lower or all at upper bounds.
CORNER_INPUTS = [
    {
        name: INPUT_BOUNDS[name][side]
        for name, side in zip(INPUT_BOUNDS, (i, j, k, k, k, k), strict=True)
    }
    for i, j, k in itertools.product((0, 1), repeat=3)
]


def create_ramp(peak, duration):
    """Return a pressure ramp that is smooth enough not to limit the order of convergence."""
    return lambda times: peak * betainc(5, 5, np.clip(times / duration, 0, 1))


def compute_sound_speed(material):
    return np.sqrt(material.B0 / material.density)


def compute_impedance(material):
    return np.sqrt(material.B0 * material.density)


def compute_isentrope(material):
    """Derive strain, pressure, wave speed and simple-wave velocity (m/s) from Vinet's energy."""
    strain = np.linspace(0, 0.5, 20001)
    eta = 1.5 * (material.B0_prime - 1)
    y = eta * (1 - (1 - strain + 1e-20j) ** (1 / 3))
    energy = 9 * material.B0 / eta**2 * (1 - (1 - y) * np.exp(y))
    pressure = -energy.imag / 1e-20  # The complex step differentiates exactly.
    speed = np.sqrt(np.gradient(pressure, strain, edge_order=2) / material.density)
    return strain, pressure, speed, 1e3 * cumulative_trapezoid(speed, strain, initial=0)


def compute_relative_error(name, actual, expected):
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"\n{name}: {100 * error:.2g}% of the peak")
    return error


def compute_simple_wave_error(cell_count):
    """Return the relative error of the velocity, against the method of characteristics.

    Pressure, wave speed and velocity are constant along each characteristic.
    """
    _, pressure, speed, velocity = compute_isentrope(TANTALUM)
    drive = create_ramp(60, 700)
    start_time = np.linspace(0, 800, 400)
    arrival = start_time + 600 / np.interp(drive(start_time), pressure, speed)
    assert (np.diff(arrival) > 0).all()
    actual = simulate_interface_velocity(
        arrival, drive, [Layer(TANTALUM, 600, cell_count)], TANTALUM, 80
    )
    expected = np.interp(drive(start_time), pressure, velocity)
    return compute_relative_error(f"Simple wave, {cell_count} cells", actual, expected)


@pytest.mark.parametrize("material", [ALUMINIUM, replace(TANTALUM, B0=215, B0_prime=4.9)])
def test_polynomial_matches_the_vinet_isentrope(material):
    strain, pressure, *_ = compute_isentrope(material)
    actual = strain * np.polynomial.polynomial.polyval(
        strain, fit_pressure_strain_polynomial(material)
    )
    np.testing.assert_allclose(actual, pressure, rtol=1e-5, atol=1e-9)


@pytest.mark.broad
def test_weak_wave_matches_the_acoustic_solution():
    times = np.linspace(0, 800, 400)
    drive = create_ramp(1e-3, 300)
    actual = simulate_interface_velocity(times, drive, [Layer(TANTALUM, 800, 120)], TANTALUM, 1)
    expected = (
        1e3 * drive(times - 800 / compute_sound_speed(TANTALUM)) / compute_impedance(TANTALUM)
    )
    assert compute_relative_error("Acoustic limit", actual, expected) < 0.005


def test_interfaces_transmit_and_reflect_by_impedance():
    times = np.linspace(0, 1150, 600)
    drive = create_ramp(1e-3, 200)
    layers = [Layer(ALUMINIUM, 2600, 250), Layer(TANTALUM, 500, 74)]
    actual = simulate_interface_velocity(times, drive, layers, LITHIUM_FLUORIDE, 1)
    al_impedance, ta_impedance, lif_impedance = map(
        compute_impedance, (ALUMINIUM, TANTALUM, LITHIUM_FLUORIDE)
    )
    electrode_time, sample_time = (
        layer.thickness / compute_sound_speed(layer.material) for layer in layers
    )
    transmitted = (
        2 * ta_impedance / (al_impedance + ta_impedance) * 2 / (ta_impedance + lif_impedance)
    )
    # The amplitude factor of one round trip in the sample.
    reflection_factor = (
        (lif_impedance - ta_impedance)
        / (lif_impedance + ta_impedance)
        * (al_impedance - ta_impedance)
        / (al_impedance + ta_impedance)
    )
    waves = [
        reflection_factor**n * drive(times - electrode_time - (2 * n + 1) * sample_time)
        for n in range(2)
    ]
    assert (
        compute_relative_error("Impedance matching", actual, 1e3 * transmitted * sum(waves)) < 0.005
    )


def test_a_simple_wave_follows_its_characteristics_to_second_order():
    errors = np.array([compute_simple_wave_error(cell_count) for cell_count in (45, 90, 180)])
    orders = np.log2(errors[:-1] / errors[1:])
    print("Orders:", orders.round(2))
    assert errors[1] < 0.005
    assert (orders > 1.8).all()


def test_the_window_matches_the_nonlinear_impedance():
    """A simple wave in the sample meets the window where their pressure-velocity curves cross."""
    _, ta_pressure, _, ta_velocity = compute_isentrope(TANTALUM)
    _, lif_pressure, _, lif_velocity = compute_isentrope(LITHIUM_FLUORIDE)
    incident = np.interp(15, ta_pressure, ta_velocity)
    velocity_sum = lif_velocity + np.interp(lif_pressure, ta_pressure, ta_velocity)
    expected = np.interp(2 * incident, velocity_sum, lif_velocity)
    layers = [Layer(TANTALUM, 1000, 150)]
    actual = simulate_interface_velocity(
        [650.0], create_ramp(15, 300), layers, LITHIUM_FLUORIDE, 30
    )
    assert compute_relative_error("Nonlinear impedance matching", actual, expected) < 0.005


def test_elastic_precursor_matches_its_analytic_speed_and_amplitude():
    # This low yield stress keeps the wave linear, where the closed form is exact.
    shear_modulus = 69.0
    yield_stress = 0.01
    solid = replace(TANTALUM, strength=Strength(shear_modulus, yield_stress))
    modulus = solid.B0 + 4 / 3 * shear_modulus
    elastic_limit = yield_stress * modulus / (2 * shear_modulus)
    elastic_speed = np.sqrt(modulus / solid.density)
    times = np.linspace(0, 1170, 800)  # Ends before the plastic wave arrives.
    drive = create_ramp(3 * elastic_limit, 150)
    window = replace(TANTALUM, B0=0.9 * modulus)  # A stiffer one would cause plastic yield.
    actual = simulate_interface_velocity(times, drive, [Layer(solid, 4000, 2000)], window, 1)
    stress = np.minimum(drive(times - 4000 / elastic_speed), elastic_limit)
    expected = 2e3 * stress / (solid.density * elastic_speed + compute_impedance(window))
    assert compute_relative_error("Elastic precursor", actual, expected) < 0.02


def test_plastic_wave_speed_matches_the_hardening_modulus():
    shear_modulus = 69.0
    hardening = 100.0
    solid = replace(TANTALUM, strength=Strength(shear_modulus, 0.0, hardening))
    modulus = solid.B0 + 4 / 3 * shear_modulus * hardening / (3 * shear_modulus + hardening)
    matched_window = replace(TANTALUM, B0=modulus)
    times = np.linspace(0, 500, 400)
    drive = create_ramp(1e-3, 300)
    actual = simulate_interface_velocity(times, drive, [Layer(solid, 800, 120)], matched_window, 1)
    expected = (
        1e3
        * drive(times - 800 / compute_sound_speed(matched_window))
        / compute_impedance(matched_window)
    )
    assert compute_relative_error("Plastic wave", actual, expected) < 0.005


@pytest.mark.parametrize("missing_physics, bound", [(False, 0.1), (True, 0.5)])
def test_discretization_error_is_below_the_noise(missing_physics, bound):
    changes = []
    input_sets = [NOMINAL_INPUTS] if missing_physics else [NOMINAL_INPUTS, *CORNER_INPUTS]
    for shot, inputs in itertools.product(SHOTS, input_sets):
        coarse, fine = (
            shot.velocity(
                shot.times, **inputs, refinement=refinement, missing_physics=missing_physics
            )
            for refinement in (1, 2)
        )
        changes.append(np.abs(fine - coarse).max() / shot.noise)
    print(f"\nHalving the cells, strength {missing_physics}: {max(changes):.2g} of the noise")
    assert max(changes) < bound


def test_every_shot_converges_under_mesh_refinement():
    orders = []
    for shot in SHOTS:
        traces = [
            shot.velocity(shot.times, **NOMINAL_INPUTS, refinement=refinement)
            for refinement in (1, 2, 4)
        ]
        coarse_change, fine_change = np.linalg.norm(np.diff(traces, axis=0), axis=1)
        orders.append(np.log2(coarse_change / fine_change))
    print(f"\nOrders of the shots: {min(orders):.2f} to {max(orders):.2f}")
    assert min(orders) > 1.4  # The ramp's curvature is discontinuous at time zero.


def test_no_shock_forms_within_a_record():
    """No characteristic in the window overtakes an earlier one before the last reading.

    A shock in the metals would reach the window as a jump, and so fail this test too.
    """
    *_, speeds, velocities = compute_isentrope(LITHIUM_FLUORIDE)
    for shot, inputs in itertools.product(SHOTS, CORNER_INPUTS):
        times = np.arange(0.0, shot.times[-1])
        speed = np.interp(shot.velocity(times, **inputs), velocities, speeds)
        final_depths = speed * (shot.times[-1] - times)
        assert (np.diff(final_depths) < 0).all(), (shot.label, inputs)


@pytest.mark.parametrize("name", INPUT_BOUNDS)
def test_traces_are_smooth_in_each_input(name):
    shot = SHOTS[0]
    low, high = INPUT_BOUNDS[name]
    values = NOMINAL_INPUTS[name] + (high - low) * np.linspace(-0.02, 0.02, 25)
    traces = [shot.velocity(shot.times, **NOMINAL_INPUTS | {name: value}) for value in values]
    assert np.abs(np.diff(traces, 4, axis=0)).max() < 1e-3 * shot.noise


def test_nine_shots_are_picklable_and_have_noise_of_half_to_one_percent_of_the_peak():
    assert len({shot.label for shot in SHOTS}) == 9
    for shot in SHOTS:
        trace = pickle.loads(pickle.dumps(shot.velocity))(shot.times, **NOMINAL_INPUTS)
        assert len(trace) >= 200
        assert 0.005 <= shot.noise / trace.max() <= 0.01
        np.testing.assert_allclose(shot.velocity(shot.times[90:91], **NOMINAL_INPUTS), trace[90])
    start_time = time.process_time()
    for shot, inputs in itertools.product(SHOTS, CORNER_INPUTS):
        shot.velocity(shot.times, **inputs)
    seconds_per_run = (time.process_time() - start_time) / (len(SHOTS) * len(CORNER_INPUTS))
    print(f"\nCPU time: {1e3 * seconds_per_run:.1f} ms a run")


@pytest.mark.parametrize("missing_physics", [False, True])
def test_campaign_has_the_stated_time_and_velocity_errors(missing_physics):
    data, nuisance = synthetic_campaign(1, missing_physics)
    assert list(data) == ["shot", "time", "v", "v_sd"]
    assert data.equals(synthetic_campaign(1, missing_physics)[0])
    assert len(set(np.hstack(list(nuisance.values())))) == 28
    z_scores = []
    for j, shot in enumerate(SHOTS):
        shot_values = {name: np.broadcast_to(values, 9)[j] for name, values in nuisance.items()}
        exact = shot.velocity(shot.times, **TRUTH, **shot_values, missing_physics=missing_physics)
        sd = np.hypot(shot.noise, TIME_ERROR * np.gradient(exact, shot.times))
        z_scores.extend((data["v"][data.shot == shot.label] - exact) / sd)
    assert abs(np.std(z_scores) - 1) < 3 / np.sqrt(2 * len(z_scores))


def compute_best_fit_residuals(data):
    """Return least-squares residuals over the noise sd, of shape (shot, reading).

    The 30 unknowns are bounded by their uniform priors, or at 3 sd of their normal priors.
    """
    bounds = PRIORS | {
        name: (mean - 3 * sd, mean + 3 * sd) for name, (mean, sd) in NUISANCE.items()
    }
    low, high = np.array(list(bounds.values())).T
    # Three unknowns are shared, and each shot has three more.
    unknown_indices = np.array([[0, 1, 2, *range(3 + 3 * j, 6 + 3 * j)] for j in range(9)])
    readings = data["v"].to_numpy().reshape(9, -1)

    def compute_residuals(unit_cube_point):
        inputs = low + (high - low) * unit_cube_point[unknown_indices]
        residuals = [
            (measured - shot.velocity(shot.times, *shot_inputs)) / shot.noise
            for shot, measured, shot_inputs in zip(SHOTS, readings, inputs, strict=True)
        ]
        return np.concatenate(residuals)

    sparsity = np.repeat(
        [np.isin(range(30), indices) for indices in unknown_indices], readings.shape[1], axis=0
    )
    fit = least_squares(
        compute_residuals, np.full(30, 0.5), bounds=(0, 1), jac_sparsity=sparsity, ftol=1e-4
    )
    assert fit.success
    return fit.fun.reshape(9, -1)


@pytest.mark.parametrize("missing_physics, low, high", [(False, 0.9, 1.1), (True, 2.0, 3.0)])
def test_best_fit_residuals_exceed_the_noise_only_with_strength(missing_physics, low, high):
    squares = compute_best_fit_residuals(synthetic_campaign(1, missing_physics)[0]) ** 2
    rms_residual = np.sqrt(squares.mean())
    rms_residual_by_shot = np.sqrt(squares.mean(axis=1))
    print(
        f"\nResiduals, strength {missing_physics}: {rms_residual:.2f}, "
        f"by shot {rms_residual_by_shot.round(1)}"
    )
    assert low < rms_residual < high


@pytest.mark.parametrize(
    "change, message",
    [
        ({"B0": -1.0}, "must be positive"),
        ({"density": np.nan}, "must be positive"),
        ({"sample": -1e4}, "thickness"),
        ({"scale": 20.0}, "is valid from"),
        ({"time": [np.nan]}, "finite"),
    ],
)
def test_unphysical_inputs_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        SHOTS[0].velocity(**{"time": [500.0]} | NOMINAL_INPUTS | change)


def test_too_low_a_max_pressure_raises():
    with pytest.raises(FloatingPointError, match="exceeds max_pressure=1 GPa"):
        simulate_interface_velocity(
            [900.0], create_ramp(60, 500), [Layer(TANTALUM, 600, 90)], TANTALUM, 1
        )
