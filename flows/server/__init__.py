"""The embedded Prefect and MLflow servers, and their login."""
