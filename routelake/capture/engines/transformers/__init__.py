"""Capture in transformers' `generate` and continuous batching."""
