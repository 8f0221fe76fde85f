"""The benchmark of long contexts: a million tokens on one GPU, and one rank's shard of them."""
