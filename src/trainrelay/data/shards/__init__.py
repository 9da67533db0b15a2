"""Streams with shards, which all workers and ranks read at once."""
