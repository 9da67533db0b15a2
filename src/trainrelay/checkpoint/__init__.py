"""Checkpoints: their format, the protocol between attempts, and what to keep."""
