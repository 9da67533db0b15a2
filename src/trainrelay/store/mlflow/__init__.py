"""The store in MLflow."""
