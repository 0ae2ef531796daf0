"""From a request id to its routing: ranged fetches, and their assembly."""
