"""Context parallelism through a model: each rank runs it on its own shard of one batch."""
