"""An exported model as its consumers see it. Nothing here imports torch."""
