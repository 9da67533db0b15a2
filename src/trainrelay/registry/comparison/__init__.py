"""`trainrelay compare`, and a comparison of two versions as text."""
