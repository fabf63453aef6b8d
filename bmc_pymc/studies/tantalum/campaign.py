"""The simulation campaign: a Latin hypercube of simulator runs, and an emulator, for each shot.

A shot is one experiment, and its simulator is the wave-propagation code in `wave_code`.
"""

from concurrent.futures import Executor
from pathlib import Path

import bmc_pymc as bmc
from bmc_pymc.studies.tantalum.experiments import NUISANCE, PRIORS, SHOTS, Shot

DEFAULT_RUN_COUNT = 5_000
# An emulator's error is negligible if it is this many times smaller than the noise sd.
_NOISE_TO_TOLERANCE_RATIO = 100
# Nuisance priors are not truncated, so the design extends this many sds from their means.
_NUISANCE_RANGE_IN_SDS = 4.5
DESIGN_RANGES = PRIORS | {
    name: (mean - _NUISANCE_RANGE_IN_SDS * sd, mean + _NUISANCE_RANGE_IN_SDS * sd)
    for name, (mean, sd) in NUISANCE.items()
}


def emulate(
    shots: tuple[Shot, ...] = SHOTS,
    run_count: int = DEFAULT_RUN_COUNT,
    executor: Executor | None = None,
    store: Path | None = None,
) -> dict[str, bmc.Emulator]:
    """Run the wave code `run_count` times for each shot, and return the emulators by shot label.

    If `store` is a directory, the runs and emulators are cached there and reused.
    """
    emulators = {}
    for shot_index, shot in enumerate(shots):
        emulator_path = store / f"{shot.label}_{run_count}.nc" if store else None
        if emulator_path and emulator_path.exists():
            emulators[shot.label] = bmc.Emulator.load(emulator_path)
            continue
        design = bmc.run_design(
            shot.velocity,
            DESIGN_RANGES,
            run_count,
            x={"time": shot.times},
            executor=executor,
            store=emulator_path.with_suffix(".db") if emulator_path else None,
            random_seed=shot_index,
        )
        emulators[shot.label] = bmc.Emulator.fit(
            design["inputs"],
            design["outputs"],
            tolerance=shot.noise / _NOISE_TO_TOLERANCE_RATIO,
            random_seed=shot_index,
        )
        if emulator_path:
            emulators[shot.label].save(emulator_path)
    return emulators
