"""The quantity whose epistemic variance an experiment should reduce."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bmc_pymc.analysis.design.candidate import draw_sobol_normals
from bmc_pymc.analysis.draws import Draws
from bmc_pymc.analysis.margins.downstream import DownstreamFunction
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.core.errors import warn_user
from bmc_pymc.declarations.roles import Roles

# The number of quasi-random aleatory values over which a traced quantity is averaged. All draws
# share those values, so the average's error adds little variance between the draws.
_TRACED_SAMPLE_COUNT = 1_024
# The number of such values for a quantity that cannot be traced, which needs a call for each.
_UNTRACED_SAMPLE_COUNT = 32
# A smaller sd over the draws, relative to the largest value, is rounding error.
_MIN_RELATIVE_SD = 1e-13


def compute_quantity_draws(
    function: Callable[..., ArrayLike],
    roles: Roles,
    draws: Draws,
    populations: Populations,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the mean of `function` over new experiments, for each posterior draw."""
    epistemic_values = {name: array for name, array in draws.values.items() if array.ndim == 1}
    names = [*epistemic_values, *populations.names]
    downstream = DownstreamFunction(function, names, roles.fixed, None, False, roles.vectors)
    populations = populations.select_parameters(downstream.function.parameter_names)
    normals = draw_sobol_normals(_TRACED_SAMPLE_COUNT, populations.dimension, rng)

    def build_arguments(chunk: slice, sample_count: int) -> dict[str, np.ndarray]:
        shape = (chunk.stop - chunk.start, sample_count, populations.dimension)
        values = populations.compute_values(chunk, np.broadcast_to(normals[:sample_count], shape))
        return values | {name: array[chunk, None] for name, array in epistemic_values.items()}

    downstream.trace_and_verify(build_arguments(slice(0, len(draws)), _UNTRACED_SAMPLE_COUNT))
    sample_count = _TRACED_SAMPLE_COUNT if downstream.is_traced else _UNTRACED_SAMPLE_COUNT
    if not populations.names:
        sample_count = 1
    if not downstream.is_traced:
        warn_user(f"rank_experiments will call quantity {len(draws) * sample_count:,} times")
    means = np.empty(len(draws))
    for chunk in iterate_chunks(len(draws), sample_count):
        outputs, _ = downstream(build_arguments(chunk, sample_count))
        if downstream.output_count != 1:
            raise ValueError(
                f"quantity must return one number, but its outputs have the shapes "
                f"{downstream.output_shapes}"
            )
        means[chunk] = outputs.reshape(-1, sample_count).mean(axis=1)
    if invalid_count := np.count_nonzero(~np.isfinite(means)):
        raise ValueError(
            f"quantity must be finite, but fails or is infinite at {invalid_count:,} of "
            f"{len(means):,} posterior draws. {downstream.first_failure}".rstrip()
        )
    if means.std() <= _MIN_RELATIVE_SD * np.abs(means).max():
        raise ValueError(
            f"quantity has no epistemic variance to reduce: its mean is {means[0]:g} at every draw"
        )
    return means
