"""Reads the datasets of torchvision and timm as sources, if their code is unchanged."""
