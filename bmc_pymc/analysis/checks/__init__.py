"""The diagnostics that `check` runs. Each returns a list of `Finding`."""
