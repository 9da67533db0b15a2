"""Scoring a model on the validation data, for training, the gate and promotion."""
