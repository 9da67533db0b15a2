"""What a version is: its files, its identity, and how MLflow shows it."""
