"""The ranking of candidate experiments by their expected information gain."""
