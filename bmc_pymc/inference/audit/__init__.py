"""Look for posterior mass that a run's chains have missed, by importance sampling."""
