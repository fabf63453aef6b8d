"""The Gaussian-process discrepancy, which is integrated out of the likelihood."""
