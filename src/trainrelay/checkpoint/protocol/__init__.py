"""How a run's attempts agree on which checkpoints exist, and which are kept."""
