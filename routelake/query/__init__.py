"""SQL over a lake, through DuckDB. It imports no torch."""

from routelake.query.connection import connect

__all__ = ["connect"]
