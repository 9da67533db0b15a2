"""Paths in a home that was moved, copied or restored."""
