"""The KL loss that trains the indexer."""
