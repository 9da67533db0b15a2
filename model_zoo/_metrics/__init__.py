"""What a classifier is measured by, beside its accuracy and its loss."""
