"""What starts the ranks. Each launcher is a supervised child, and never retries."""
