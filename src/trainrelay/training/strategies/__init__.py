"""Where the model lives, and how the gradients of a step come together."""
