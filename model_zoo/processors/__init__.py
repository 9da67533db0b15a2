"""The ready recipes' processors. A version ships one of these files, so none imports another."""
