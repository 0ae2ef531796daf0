"""A reader for each engine's replies."""
