"""Where runs are kept: one small interface, over MLflow or a plain folder."""
