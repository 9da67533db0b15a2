"""Whether other machines can see a folder."""

from pathlib import Path

import psutil

_SHARED = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "fuse.")


def is_shared(folder: Path) -> bool:
    """Whether `folder`, which need not exist, lies on a network file system."""
    folder = folder.resolve()
    # Of two mounts at one place, the later hides the earlier.
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    nearest = next((each for each in (folder, *folder.parents) if each in kinds), None)
    return nearest is not None and kinds[nearest].startswith(_SHARED)
