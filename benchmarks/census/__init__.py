"""Public architectures and common hand-written patterns, each through `trainrelay check`."""
