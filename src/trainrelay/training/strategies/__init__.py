"""The ways to train in several processes."""
