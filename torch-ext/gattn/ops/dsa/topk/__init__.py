"""Exact top-k of rows of scores."""
