"""Streams the rows of CSV, JSON Lines and Parquet files, and writes them."""
