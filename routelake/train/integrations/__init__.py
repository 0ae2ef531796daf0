"""Routing as each trainer takes it."""
