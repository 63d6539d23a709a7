"""A torch.compile backend for mixed precision."""
