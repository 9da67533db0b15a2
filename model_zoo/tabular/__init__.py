"""A label or a value from a table's columns."""
