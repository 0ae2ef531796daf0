"""Forcing recorded experts in a transformers model."""
