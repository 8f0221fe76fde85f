"""What the DSA ops share: their arguments, the addressing of keys and heads, and the online softmax."""
