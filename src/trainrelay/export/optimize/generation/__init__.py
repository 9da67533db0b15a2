"""`export.optimize` for a model that generates."""
