"""Which commits exist, and which segment answers for each position of a request."""
