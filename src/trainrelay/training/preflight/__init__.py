"""Checks at the start of an attempt, for mistakes that would train to the end without an error."""
