"""One reader for each format of weights file. `dispatch.py` lists them."""
