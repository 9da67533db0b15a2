"""The names, types and shapes that an exported file takes and gives."""
