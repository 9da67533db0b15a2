"""The export of a causal language model with its key-value cache, and the gate on its text."""
