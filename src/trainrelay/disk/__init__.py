"""This machine's disk: the home, the cache, downloads and temporary folders."""
