"""`trainrelay doctor`: the state of the installation."""
