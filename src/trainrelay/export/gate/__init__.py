"""The comparison with PyTorch that every exported file must pass."""
