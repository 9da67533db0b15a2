"""Prefect tasks: each calls the engine once, and returns a small reference."""
