"""Exports, and the gate that each must pass."""
