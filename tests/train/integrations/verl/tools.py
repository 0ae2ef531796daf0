"""The tool of a job. verl loads it by its path."""

from verl.tools.function_tool import function_tool

from tests.train.integrations.verl import task  # noqa: F401  it registers the parser


@function_tool
def echo(token: int):
    """Answers with a few words.

    Args:
        token: The token that called.
    """
    return f"w{token} w7 w{token - 400}"
