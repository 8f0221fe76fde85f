"""The benchmark of the gated delta rule: its ops, Qwen3.5's linear-attention block, and a whole Qwen3.5."""
