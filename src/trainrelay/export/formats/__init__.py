"""The export formats, and the exporters that write each."""
