"""The posterior draws of the parameters that belong to one fitted experiment."""

from collections.abc import Hashable

import numpy as np

from bmc_pymc.analysis.draws import Draws, add_fitted_unit_values
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.nesting import join_labels
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.problem import Problem


def find_experiment_index(problem: Problem, label: Hashable) -> int:
    """Return the index of the fitted experiment `label`, or of the row if values vary by row."""
    table = problem.table
    if table.experiment is None and not problem.roles.aleatory:
        raise ValueError(
            f"experiment is {label!r}, but the model has no experiment column and no aleatory "
            "parameter; omit experiment"
        )
    if isinstance(label, tuple) and table.nesting:
        label = join_labels(label)
    if not np.isscalar(label) and np.ndim(np.array(label, dtype=object)):
        raise TypeError(f"experiment must be a single label, not {label!r}")
    labels = table.row_labels if table.experiment is None else table.experiments
    (index,) = find_label_indices(labels, [label])
    if index < 0:
        raise ValueError(
            f"experiment is {label!r}, but must be a fitted label of "
            f"{'/'.join(table.levels) or 'the rows'}: {format_items(labels)}. Omit it for a new "
            "experiment"
        )
    return int(index)


def select_experiment_values(
    model: CalibrationModel, draws: Draws, experiment_index: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the experiment's aleatory and nuisance values, each over (draw,)."""
    roles = model.problem.roles
    values = add_fitted_unit_values(model, draws, rng) if roles.aleatory else draws.values
    return {name: values[name][:, experiment_index] for name in roles.per_unit_names}
