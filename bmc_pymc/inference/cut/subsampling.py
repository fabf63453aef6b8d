"""Auxiliary runs of the default samplers, inside one step of the cut."""

import numpy as np

from bmc_pymc.inference.checkpoint.log import StepLog
from bmc_pymc.inference.driver import SamplingOutcome, run_samplers
from bmc_pymc.inference.results import ResultBuilder
from bmc_pymc.inference.samplers.protocol import SamplingContext
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.selection import select_samplers
from bmc_pymc.inference.settings import SamplingSettings


def sample_search_result(
    search: SearchResult, settings: SamplingSettings, rng: np.random.Generator
) -> SamplingOutcome:
    """Sample the target of `search` as `method="auto"` does, without a checkpoint."""
    model = search.target.model
    return run_samplers(
        select_samplers(search),
        SamplingContext(model, settings, search),
        ResultBuilder(model, search.target.problem, var_names=[]),
        StepLog(int(rng.integers(2**62))),
    )
