"""What attaches to the loop: saving, validation, EMA, logging and the user's hooks."""
