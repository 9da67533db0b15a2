"""Models that turn a text into a vector, trained on pairs of a query and its positive."""
