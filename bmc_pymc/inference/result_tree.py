"""The DataTree of a result, which adapts the log-likelihood of correlated readings to ArviZ.

For correlated readings, the `log_likelihood` group holds the leave-one-out terms
`log p(y_i | y_-i, parameters)`, and a correction that makes their sum the joint log-likelihood.
ArviZ assumes independent readings, and its functions need three different things:

- `az.loo` and `az.compare` need the leave-one-out terms alone.
- `az.psense` and the functions built on it need the joint log-likelihood.
- `az.loo_pit`, `az.loo_expectations` and the functions built on them need predictive draws of
  `y_i` given `y_-i`. PyMC's predictive draws are not conditional on any reading.

ArviZ has no extension point for this, and reads the groups in the same way for each purpose. So the
tree identifies its caller from the call stack. tests/inference/test_arviz.py is the contract test.
"""

import inspect
from types import FrameType
from typing import Any

import xarray as xr

from bmc_pymc.core.errors import format_items
from bmc_pymc.likelihood.gaussian import has_leave_one_out_logp
from bmc_pymc.likelihood.joint_likelihood import CORRECTION_SUFFIX

_LOG_LIKELIHOOD_GROUP = "log_likelihood"
_PREDICTIVE_GROUP = "posterior_predictive"
# An attribute of the variables of the `log_likelihood` group that hold leave-one-out terms.
_LEAVE_ONE_OUT_ATTRIBUTE = "leave_one_out"

_LOO_PACKAGE = "arviz_stats.loo"
_PSENSE_MODULE = "arviz_stats.psense"
_LOG_DENSITY_MODULE = "pymc.stats.log_density"


class ResultTree(xr.DataTree):
    """A DataTree on which ArviZ's functions are correct for correlated readings, or raise."""

    __slots__ = ()

    @property
    def data_vars(self) -> Any:
        """The variables, without joint corrections, because `az.loo` requires a single one."""
        dataset = self.to_dataset()
        if self.name != _LOG_LIKELIHOOD_GROUP:
            return dataset.data_vars
        correction_names = [f"{name}{CORRECTION_SUFFIX}" for name in dataset.data_vars]
        return dataset.drop_vars(correction_names, errors="ignore").data_vars

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name == _LOG_LIKELIHOOD_GROUP and _find_calling_frame(_PSENSE_MODULE):
            return xr.DataTree(_sum_joint_log_likelihood(value.to_dataset()), name=name)
        if name == _PREDICTIVE_GROUP and _find_calling_frame(_LOO_PACKAGE):
            _require_independent_readings(self)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, xr.Dataset):
            if key == _LOG_LIKELIHOOD_GROUP:
                _mark_leave_one_out_terms(value)
            value = ResultTree(value)  # xarray would make the group a plain DataTree.
        super().__setitem__(key, value)


def to_result_tree(tree: xr.DataTree) -> ResultTree:
    """Return the groups of `tree` as a `ResultTree`. The arrays are shared."""
    return ResultTree.from_dict(tree.to_dict())


def _find_calling_frame(module_prefix: str) -> FrameType | None:
    """Return the innermost stack frame whose module's name starts with `module_prefix`."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(module_prefix):
        frame = frame.f_back
    return frame


def _mark_leave_one_out_terms(log_likelihood: xr.Dataset) -> None:
    """Set an attribute on the leave-one-out terms that `pm.compute_log_likelihood` is storing.

    Its `var_names` can omit the joint correction, and then only its `model` argument shows that
    the readings are correlated.
    """
    frame = _find_calling_frame(_LOG_DENSITY_MODULE)
    if frame is None:
        return
    for rv in frame.f_locals["model"].observed_RVs:
        if rv.name in log_likelihood and has_leave_one_out_logp(rv):
            log_likelihood[rv.name].attrs[_LEAVE_ONE_OUT_ATTRIBUTE] = 1


def _list_correlated_names(log_likelihood: xr.Dataset) -> list[str]:
    """Return the names of the variables that hold leave-one-out terms."""
    return [
        str(name)
        for name, terms in log_likelihood.data_vars.items()
        if _LEAVE_ONE_OUT_ATTRIBUTE in terms.attrs or f"{name}{CORRECTION_SUFFIX}" in log_likelihood
    ]


def _sum_joint_log_likelihood(log_likelihood: xr.Dataset) -> xr.Dataset:
    """Replace each variable of leave-one-out terms by the joint log-likelihood of its readings.

    The correction becomes zero, so a selection by name is correct with or without it. The
    dimension `obs` is summed out, because a subset of the terms is not a log-likelihood.
    """
    joint_terms = {}
    for name in _list_correlated_names(log_likelihood):
        correction_name = f"{name}{CORRECTION_SUFFIX}"
        if correction_name not in log_likelihood:
            raise ValueError(
                f"the readings {name!r} are correlated, so power-scaling needs "
                f"{correction_name!r}, which the log_likelihood group lacks; call "
                "pm.compute_log_likelihood again without var_names"
            )
        correction = log_likelihood[correction_name]
        joint_terms[name] = log_likelihood[name].sum("obs", skipna=False) + correction
        joint_terms[correction_name] = xr.zeros_like(correction)
    summed = log_likelihood.assign(joint_terms)
    return summed[list(summed.data_vars)]  # Indexing drops the coordinates that are now unused.


def _require_independent_readings(tree: xr.DataTree) -> None:
    """Raise `ValueError` if `tree` has predictive draws of correlated readings."""
    if _LOG_LIKELIHOOD_GROUP not in tree.children:
        return
    correlated_names = _list_correlated_names(tree.children[_LOG_LIKELIHOOD_GROUP].to_dataset())
    predictive = tree.children[_PREDICTIVE_GROUP]
    if predicted_names := [name for name in correlated_names if name in predictive]:
        raise ValueError(
            f"the readings {format_items(predicted_names)} are correlated, so this function needs "
            "predictive draws of each reading given the others, but those in posterior_predictive "
            "are not conditional on any reading; use az.loo, az.compare or bmc.validate"
        )
