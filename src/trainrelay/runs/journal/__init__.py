"""What a run notes for the person who looks at it later. No resume depends on any of it."""
