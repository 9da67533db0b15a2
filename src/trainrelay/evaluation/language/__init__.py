"""Scores language models on the same texts, whatever their tokenizers."""
