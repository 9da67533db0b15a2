"""Frees older runs and versions: `trainrelay prune`, and a recipe's `retention`."""
