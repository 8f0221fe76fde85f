"""What every family shares: the one way to define an op, the card, launches, checks, packed sequences and tiles."""
