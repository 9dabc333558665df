"""`unhang.torch.DataLoader`, a concept a file. Start at loader.py."""
