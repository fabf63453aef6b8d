"""Independence Metropolis on the shared variables, with the aleatory values nearly integrated out.

A unit is an experiment, or a row if there are no experiments. The shared variables are those that
all units have in common. Given them, each unit's aleatory value is proposed from a grid
approximation of its conditional density. The Metropolis step corrects the approximation error, so
the draws are exact. Unlike NUTS, this sampler does not slow down where small noise constrains the
aleatory values tightly.
"""

from dataclasses import replace

import numpy as np

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.inference.samplers.adaptive_grid import MAX_NODE_COUNT, draw_on_adaptive_grids
from bmc_pymc.inference.samplers.independence import (
    MAX_DIMENSION,
    Batch,
    IndependenceSampler,
    IndependenceState,
)
from bmc_pymc.inference.samplers.protocol import (
    Block,
    SamplingContext,
    Transition,
    UnsupportedModelError,
)
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.protocol import replace_non_finite
from bmc_pymc.inference.targets.unit_logp import build_unit_logp, has_independent_units

# The maximum number of units. A fit of that size evaluates about a billion per-unit log densities.
MAX_UNIT_COUNT = 5_000


def find_unmet_requirement(target: ModelTarget) -> str | None:
    """Return the requirement of `CollapsedSampler` that `target` does not meet, or None."""
    problem = target.problem
    if not problem or len(problem.sampled_names) != 1 or problem.roles.score_names:
        return "exactly one aleatory parameter that is not integrated out, and no nested groups"
    if target.has_unknown_cost or target.is_black_box:
        return "a traced simulator"
    if target.horseshoe or not has_independent_units(target.model):
        return "experiments that are independent given the shared variables"
    if (
        not 0 < target.shared_dimension <= MAX_DIMENSION
        or problem.table.unit_count > MAX_UNIT_COUNT
    ):
        return (
            f"1 to {MAX_DIMENSION} shared unknowns, and at most {MAX_UNIT_COUNT:,} aleatory values"
        )
    return None


class PseudoMarginalSampler(IndependenceSampler):
    """Pseudo-marginal Metropolis (Andrieu and Roberts, 2009) with an independence proposal.

    A subclass draws the aleatory values in `evaluate_proposals`.
    """

    has_costly_evaluations = True

    def run_chains(
        self, state: IndependenceState, starts: Batch, batch: Batch, rng: np.random.Generator
    ) -> Transition[IndependenceState]:
        """Run the chains, and record the joint log density as `lp`, as other samplers do."""
        transition = super().run_chains(state, starts, batch, rng)
        assert transition.block is not None
        points = transition.block.points
        # A rejected proposal repeats a point, which is evaluated only once.
        distinct_points, indices = np.unique(np.concatenate(points), axis=0, return_inverse=True)
        logp = self.context.target.compute_logp(distinct_points)[indices].reshape(points.shape[:2])
        return replace(transition, block=Block(points, transition.block.stats | {"lp": logp}))


class CollapsedSampler(PseudoMarginalSampler):
    """Pseudo-marginal Metropolis whose aleatory values come from adaptive grids."""

    name = "collapsed"

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        target = context.target
        self._unit_count = target.dimension - target.shared_dimension
        graphs = target.to_layout_graphs([build_unit_logp(context.model)])
        self._compute_unit_logp = target.compile_graphs(graphs, self._unit_count)

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        if requirement := find_unmet_requirement(target):
            raise UnsupportedModelError(
                f'method="{cls.name}" needs {requirement}; use method="auto"'
            )

    def evaluate_proposals(
        self, shared_points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `shared_points` with a draw of each unit's value appended, and a log density.

        The log density is an estimate of the marginal one of each shared point.
        """
        target = self.context.target
        points = target.layout.pad_points(shared_points)
        log_conditional = np.empty(len(points))
        for chunk in iterate_chunks(len(points), self._unit_count * MAX_NODE_COUNT):
            values, logpdf = self._draw_unit_values(shared_points[chunk], rng)
            points[chunk, target.shared_dimension :] = values
            log_conditional[chunk] = logpdf.sum(axis=1)
        return points, target.compute_logp(points) - log_conditional

    def _draw_unit_values(
        self, shared_points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return standardized values and their proposal's log density, both over (point, unit)."""
        target = self.context.target

        def compute_logp(indices: np.ndarray, nodes: np.ndarray) -> np.ndarray:
            node_count = nodes.shape[2]
            unit_values = nodes.swapaxes(1, 2).reshape(-1, self._unit_count)
            points = np.hstack([shared_points[indices].repeat(node_count, axis=0), unit_values])
            logp = self._compute_unit_logp(points, target.run_simulator(points))
            return replace_non_finite(logp).reshape(len(indices), node_count, -1).swapaxes(1, 2)

        return draw_on_adaptive_grids(compute_logp, len(shared_points), self._unit_count, rng)
