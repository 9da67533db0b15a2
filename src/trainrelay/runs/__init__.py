"""A run as a whole: opening it, what is stored with it, its retries and its report."""
