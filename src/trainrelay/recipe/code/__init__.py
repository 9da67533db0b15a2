"""The user's code that a recipe names: finding, importing and calling it."""
