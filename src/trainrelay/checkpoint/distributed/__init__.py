"""Checkpoints that several ranks save and restore together."""
