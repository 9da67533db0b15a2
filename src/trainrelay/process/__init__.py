"""Jobs, which run in child processes that start in milliseconds and die with their parent.

In every package, `launch.py` runs in the flow's process and never imports torch, and `jobs.py`
holds the functions that it runs in children.
"""
