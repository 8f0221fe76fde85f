"""Plumbing that every family shares: argument checks, packed sequences, tiles and launches."""
