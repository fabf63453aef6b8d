"""Log densities over flat vectors, and exact changes of variables."""
