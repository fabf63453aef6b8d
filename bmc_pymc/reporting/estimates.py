"""Selection and summary of the scalar posterior variables that reports and figures display."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.analysis.prediction.bands import BAND_PROBABILITY
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.units import UNITS_ATTRIBUTE, format_with_units
from bmc_pymc.inference.convergence import TAIL_PROBABILITY
from bmc_pymc.model.builder import AUXILIARY_NAMES
from bmc_pymc.model.population import CORRELATION_DIMS, CORRELATION_NAME, VINE_NAME

# Each element takes a table row and a panel, so larger variables are displayed only on request.
_MAX_DEFAULT_ELEMENT_COUNT = 12


def extract_scalars(
    idata: xr.DataTree, var_names: str | Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Map a label such as `sigma[gauge_a]` to that element's draws, of shape (chain, draw).

    Names that the posterior lacks are skipped. A correlation matrix gives its upper triangle.
    """
    posterior = get_posterior(idata).transpose("chain", "draw", ...)
    if var_names is None:
        names = [str(name) for name in posterior if _is_displayed_by_default(posterior, str(name))]
    else:
        names = [name for name in normalize_var_names(var_names) if name in posterior]
    scalars = {}
    for name in names:
        array = posterior[name]
        element_dims = array.dims[2:]
        indices = list(np.ndindex(array.shape[2:]))
        if element_dims == CORRELATION_DIMS:
            indices = list(combinations(range(array.shape[2]), 2))
        for index in indices:
            coords = [str(array[dim].values[i]) for dim, i in zip(element_dims, index, strict=True)]
            label = f"{name}[{', '.join(coords)}]" if coords else name
            scalars[label] = array.values[:, :, *index]
    return scalars


def normalize_var_names(var_names: str | Sequence[str] | None) -> list[str]:
    """Return `var_names` as a list, which is empty for None."""
    if var_names is None:
        return []
    return [var_names] if isinstance(var_names, str) else list(var_names)


def _is_displayed_by_default(posterior: xr.Dataset, name: str) -> bool:
    """Exclude auxiliary variables, nuisance parameters, per-experiment values and large arrays."""
    array = posterior[name]
    is_auxiliary = name in (VINE_NAME, *AUXILIARY_NAMES) or f"{name}_component" in array.dims
    is_nuisance = name in posterior.attrs.get("nuisance", "").split(", ")
    # Only an aleatory parameter has the variable `<name>_new`, its value in a new experiment.
    is_aleatory = f"{name}_new" in posterior
    if array.ndim == 3:  # An outer level has `<name>_<level>` and `<name>_score_<level>`.
        stem = name.removesuffix(f"_{array.dims[2]}").removesuffix("_score")
        is_aleatory |= f"{stem}_new" in posterior
    is_large = array[0, 0].size > _MAX_DEFAULT_ELEMENT_COUNT and name != CORRELATION_NAME
    return not (is_auxiliary or is_nuisance or is_aleatory or is_large)


def select_displayed_scalars(
    results: dict[str, xr.DataTree], var_names: str | Sequence[str] | None
) -> tuple[list[str], list[dict[str, np.ndarray]]]:
    """Return the union of the results' scalar labels, and `extract_scalars` of each result."""
    available = dict.fromkeys(name for idata in results.values() for name in get_posterior(idata))
    if unknown := [name for name in normalize_var_names(var_names) if name not in available]:
        raise ValueError(
            f"var_names has {format_items(unknown)}, "
            f"but the variables are {format_items(available)}"
        )
    scalars_by_result = [extract_scalars(idata, var_names) for idata in results.values()]
    labels = list(dict.fromkeys(label for scalars in scalars_by_result for label in scalars))
    if not labels:
        raise ValueError(
            f"var_names={var_names!r} selects no variable; name the variables to show in "
            f"var_names, from {format_items(available)}"
        )
    return labels, scalars_by_result


def format_scalar_label(results: Iterable[xr.DataTree], label: str) -> str:
    """Return a label of `extract_scalars`, with its variable's units if all results agree."""
    name = label.partition("[")[0]
    posteriors = [idata["posterior"] for idata in results]
    units = {group[name].attrs.get(UNITS_ATTRIBUTE) for group in posteriors if name in group}
    return format_with_units(label, units.pop() if len(units) == 1 else None)


@np.errstate(invalid="ignore")  # The known elements of a noise term have no R-hat.
def summarize_posterior(idata: xr.DataTree) -> pd.DataFrame:
    """Return ArviZ's unrounded summary of the scalars that are displayed by default."""
    scalars = extract_scalars(idata)
    draws = xr.Dataset({label: (("chain", "draw"), values) for label, values in scalars.items()})
    table = az.summary(draws, ci_prob=BAND_PROBABILITY, ci_kind="eti", round_to="none")
    # `ci_prob` also moves the quantiles of the tail ESS, which must match the convergence rule's.
    tail_ess = az.ess(draws, method="tail", prob=TAIL_PROBABILITY)
    return table.assign(ess_tail=[float(tail_ess[name]) for name in draws.data_vars])
