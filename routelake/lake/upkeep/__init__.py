"""Deleting, compacting, collecting garbage and verifying. Each is safe beside writers, readers and a copy of itself."""
