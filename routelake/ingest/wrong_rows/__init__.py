"""Finding the rows of a reply that are not the model's routing, so that they are stored as missing.

Letters: P prompt tokens, N tokens in all, R rows in the reply.
"""
