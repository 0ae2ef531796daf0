"""From the lake to batches: the dataset, the follower and collation."""
