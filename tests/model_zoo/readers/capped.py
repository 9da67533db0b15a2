"""Prepares each `reader=path` that it is given, under a cap on memory and time, and prints how."""

import json
import resource
import sys
import time

import psutil

from trainrelay.model_zoo import coco, image_folder, mask_folder, text_table

MEMORY, SECONDS = 300 << 20, 5
READERS = {"table": text_table, "coco": coco, "images": image_folder, "masks": mask_folder}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY, -1))
    for argument in sys.argv[1:]:
        # Processor time, which a busy machine does not stretch. Past it, the system kills us.
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS, -1))
        reader, _, path = argument.partition("=")
        try:
            outcome = f"classes {READERS[reader].prepare(path, val_fraction=0.3)['classes']}"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([argument, outcome[:2000]]), flush=True)
