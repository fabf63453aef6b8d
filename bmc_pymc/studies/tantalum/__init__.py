"""The tantalum ramp-compression study of Rumsey et al., reproduced on synthetic data.

The source is their poster *Dealing with nuisance parameters in Bayesian model calibration*. The
module `experiments` describes the experiment and defines its terms.
"""
