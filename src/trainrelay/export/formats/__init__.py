"""One file for each export format. `recipe/export_formats.py` lists them."""
