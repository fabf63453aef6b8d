"""`checkpoint=`: a file from which an interrupted run continues."""
