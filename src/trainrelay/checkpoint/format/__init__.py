"""The bytes of a checkpoint: its manifest, its shards and its JSON."""
