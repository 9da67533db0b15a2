"""Tries what a promotion will need before training, so that a mistake in it costs no run."""
