"""Routing from vLLM, SGLang and FastDeploy as they are: their replies and files in, and files back out."""

from routelake.ingest.http.middleware import RoutingMiddleware
from routelake.ingest.replies import astore_reply, store_reply
from routelake.models.config import read_shape

__all__ = ["RoutingMiddleware", "astore_reply", "read_shape", "store_reply"]
