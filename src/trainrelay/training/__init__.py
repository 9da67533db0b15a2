"""The training loop, and everything that attaches to it."""
