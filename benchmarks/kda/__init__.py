"""KDA against fla, cuDNN and FlashKDA."""
