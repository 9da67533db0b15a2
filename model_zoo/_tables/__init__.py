"""How `text_table` reads CSV and JSON."""
