"""Calibration of a slow black box within a budget of calls, through a surrogate of its outputs.

The exact samplers also take proposals from such a surrogate, through `training.py`.
The modules of this package share these terms.

call
    One call of the user's function, which covers one experiment by default.
run
    The calls that give the output of every row, for one value of each parameter.
inputs, outputs
    A run's parameter values and its results as flat vectors, on the scales of `RunLayout`.
site
    A set of outputs that depend on the same inputs. Experiments that have parameter values of
    their own are separate sites.
patch
    A Gaussian process for one site around one mode of the posterior.
frame
    The whitened coordinates of a patch, in which distances are in posterior sds.
bulk, tails
    Draws of the posterior, and draws of a widened version of it.
classifier margin
    The output of the classifier of failed runs, which is positive where a run should succeed.
"""
