"""Prompts and sampling, for `routelake record` and `routelake demo`."""
