"""Hyper-connections against eager PyTorch, torch.compile, Liger and FlagGems."""
