"""What we know of transformers' MoE models. Its modules import torch; this one does not."""
