"""`trainrelay serve`, which runs the deployments on this machine."""
