"""A script, an exported archive, a name of timm or a config stands for a PyTorch module, which is then recorded."""
