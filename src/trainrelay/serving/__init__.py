"""What `predict` and `endpoint` are made of. Nothing here imports torch or Prefect."""
