"""Skips a night on which the recipe, the code and the data are those of the last finished run."""
