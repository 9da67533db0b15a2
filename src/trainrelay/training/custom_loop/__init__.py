"""`train.function`: the user's own training code in place of the built-in loop."""
