"""Reading and checking a COCO file."""
