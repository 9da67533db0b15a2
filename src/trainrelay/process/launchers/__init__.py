"""What starts a job's processes. To add a launcher, list it in `process/launch.py`."""
