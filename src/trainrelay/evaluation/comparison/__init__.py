"""Two predictors on the same rows: the difference in their metric, and its interval."""
