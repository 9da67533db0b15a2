"""Several ranks: how they meet, talk and hold their parts of a tensor."""
