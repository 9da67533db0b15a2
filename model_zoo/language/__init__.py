"""Causal language models: their tables, their adapters and their loss."""
