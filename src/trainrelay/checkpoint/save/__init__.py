"""The way from the objects to the store: copy their state, check it, and commit it."""
