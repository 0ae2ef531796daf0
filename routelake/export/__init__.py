"""Routing and expert load out of the lake, as files that other programs read."""
