"""Recipes: their schema, how they are read, and the code that they name."""
