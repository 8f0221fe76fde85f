"""The lightning indexer: its logits, its fp8 inputs, and the two fused with top-k."""
