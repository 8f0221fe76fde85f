"""What the tests share: the package under test, the oracle, seeded cases and tiny models."""
