"""The distribution of a nuisance parameter over new experiments, given each posterior draw."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.special import ndtr

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.nuisance import Hierarchical, Horseshoe, NuisanceSpec
from bmc_pymc.model.quantile_table import QuantileTable, build_quantile_table
from bmc_pymc.model.regularizers import apply_slab, draw_shared_bias
from bmc_pymc.simulators.affine import find_affine_slopes


@dataclass(frozen=True)
class NuisanceDistribution:
    """Maps standard normals, which are aleatory, to the parameter's value in a new experiment.

    `shared` is epistemic and has one value for each draw: the bias of a hierarchical prior or
    the global scale of a horseshoe. It is None if the experiments share nothing.
    """

    name: str
    spec: NuisanceSpec
    shared: np.ndarray | None

    @classmethod
    def from_draws(
        cls,
        name: str,
        spec: NuisanceSpec,
        draws: Mapping[str, np.ndarray],
        rng: np.random.Generator,
    ) -> Self:
        """Take what the experiments share from the posterior `draws` of the regularizer."""
        if isinstance(spec.regularizer, Hierarchical):
            return cls(name, spec, draw_shared_bias(draws[f"{name}_raw"], rng))
        if isinstance(spec.regularizer, Horseshoe):
            return cls(name, spec, draws[f"{name}_global"])
        return cls(name, spec, None)

    @property
    def dimension(self) -> int:
        """The number of standard normals: one for the error, and one for any horseshoe scale."""
        return 2 if isinstance(self.spec.regularizer, Horseshoe) else 1

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the value is affine in the first standard normal, given the others."""
        if self._quantile_graph is None:
            return False
        errors, values = self._quantile_graph
        return find_affine_slopes(values, [errors], False) is not None

    def compute_values(self, draw_slice: slice, standard_normals: np.ndarray) -> np.ndarray:
        """Return values over (draw, sample), from normals over (draw, sample, dimension)."""
        regularizer = self.spec.regularizer
        errors = standard_normals[..., 0]
        if self.shared is not None:
            shared = self.shared[draw_slice, None]
            if isinstance(regularizer, Horseshoe):
                # This is the quantile function of the half-Cauchy distribution.
                local_scale = np.tan(np.pi / 2 * ndtr(standard_normals[..., 1]))
                errors = errors * apply_slab(local_scale * shared, regularizer.slab_scale)
            else:
                errors = errors + shared
        if self._quantile_graph is None:
            return self._quantile_table.compute_quantiles(ndtr(errors))
        placeholder, values = self._quantile_graph
        return evaluate_graphs([values], {placeholder: errors})[0]

    @cached_property
    def _quantile_graph(self) -> tuple[Variable, Variable] | None:
        """Standardized errors and their values, or None if PyMC lacks the prior's quantiles."""
        errors = pt.dmatrix()
        try:
            return errors, self.spec.prior.map_from_standard_normal(errors)
        except ValueError:
            return None

    @cached_property
    def _quantile_table(self) -> QuantileTable:
        if self.spec.prior.is_improper:
            raise ValueError(
                f"the prior of the nuisance parameter {self.name!r} is improper, so its value in "
                "a new experiment has no distribution; give it a proper prior"
            )
        return build_quantile_table(self.spec.prior, self.name)
