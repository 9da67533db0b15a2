"""Training by several processes: how they meet, and how they share a model."""
