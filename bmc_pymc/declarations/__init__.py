"""What users declare: the table, priors, roles, noise and discrepancy."""
