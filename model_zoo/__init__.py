"""Ready models, data sets and objectives."""
