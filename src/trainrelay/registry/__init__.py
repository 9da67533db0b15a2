"""Registered versions, and which of them an alias points to."""
