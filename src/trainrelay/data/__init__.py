"""Data sets and their batches, in an order that depends only on the seed and the position."""
