"""Child processes that start in milliseconds and die with their parent."""
