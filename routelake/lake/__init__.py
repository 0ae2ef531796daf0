"""The storage format, and its writers and readers. It imports no torch."""
