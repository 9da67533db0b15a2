"""Ranks in a Slurm job.

`launcher.py` submits the job and follows it, and `node.py` runs once on each of its nodes. They
write to each other in the job's folder, through `mailbox.py`. `cleanup.py` ends the job and removes
that folder, however the launcher ends.
"""
