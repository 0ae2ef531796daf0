"""What we know of transformers' MoE models. `config`, `families` and `patches` need no torch."""
