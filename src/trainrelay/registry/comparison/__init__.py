"""How a challenger differs from the champion, row for row: the interval, and the slices."""
