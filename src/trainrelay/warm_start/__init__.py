"""Starting from weights that were trained elsewhere: sources, readers and key matching."""
