"""The public views and macros, as a connection reports them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_VIEWS = "SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal ORDER BY ALL"
_MACROS = """
SELECT function_name, parameters FROM duckdb_functions()
WHERE schema_name = 'main' AND NOT internal AND function_type IN ('macro', 'table_macro') ORDER BY ALL
"""


def views(connection: "DuckDBPyConnection") -> list[str]:
    return [name for (name,) in connection.sql(_VIEWS).fetchall()]


def macros(connection: "DuckDBPyConnection") -> dict[str, list[str]]:
    """Each macro's parameters."""
    return dict(connection.sql(_MACROS).fetchall())
