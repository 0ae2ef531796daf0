from tests.ingest.conftest import cli, lake, run  # noqa: F401
