"""DeepSeek sparse attention against DeepGEMM, torch.topk, FlashMLA and torch.compile."""
