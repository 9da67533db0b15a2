"""How `coco` reads and checks a file."""
