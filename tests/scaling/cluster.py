"""A Ray cluster on loopback. It obeys the lines on its input, and ends when that closes.

Each node has one CPU, and a cache and a home of its own in the folder that is the argument.
"""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

from trainrelay.process.launchers.ray_train import without_dashboard


def add(cluster, name):
    folder = Path(sys.argv[1], name)
    folder.mkdir()
    os.chdir(folder)
    os.environ.update(XDG_CACHE_HOME=str(folder / "cache"), TRAINRELAY_HOME=str(folder / "home"))
    return cluster.add_node(num_cpus=1)


def main():
    cluster, nodes = Cluster(enable_token_auth=False), {}
    try:
        with without_dashboard():
            add(cluster, "head")
        print(cluster.address, flush=True)
        for verb, name in map(str.split, sys.stdin):
            if verb == "add":
                nodes[name] = add(cluster, name)
            else:
                cluster.remove_node(nodes[name], allow_graceful=False)
            print("done", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
