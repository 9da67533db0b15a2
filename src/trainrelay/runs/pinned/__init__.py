"""What a run keeps as it first saw it, so that a resume trains the same weights."""
