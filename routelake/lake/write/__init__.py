"""From `append` to a commit: the writer, its queue, the spool and the committer."""
