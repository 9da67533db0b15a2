"""Reading and checking CSV and JSON tables."""
