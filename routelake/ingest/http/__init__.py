"""Storing replies as they pass: the middleware and the proxy."""
