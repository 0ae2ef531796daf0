"""Where a reply's rows start. No engine echoes the offset, so it is counted back from the last token.

Speculative decoding can accept draft tokens past the stop. Older SGLangs cut those from the output but keep their rows,
and the surplus then looks like an earlier start.
"""

from collections.abc import Collection

from routelake.errors import InputError
from routelake.ingest.engines.choice import Choice

_MAX_SURPLUS = 32  # more than a draft's length


def place_rows(choice: Choice, num_rows: int, earlier_ends: Collection[int]) -> tuple[int, bool]:
    """The first row's position, and whether it is certain. `earlier_ends` is where other turns' rows ended."""
    end, asked = choice.num_tokens - 1, choice.asked_start
    start = end - num_rows
    if asked is not None and asked <= choice.prompt_tokens and start:  # an old engine ignores the offset
        surplus = asked - start
        if 0 < surplus <= _MAX_SURPLUS and (choice.speculated or 2 * surplus < num_rows):  # else suspect the shape
            return asked, True
    if choice.speculated and -_MAX_SURPLUS <= start < 0 <= end:
        return 0, True
    if not 0 <= start <= choice.prompt_tokens:
        raise InputError(
            f"routed_experts has {num_rows} rows, but {choice.prompt_tokens} prompt and {choice.output_tokens} "
            f"generated tokens need {end}, or {max(choice.output_tokens - 1, 0)} at least with a "
            "start offset: is the model's shape right?"
        )
    if not choice.speculated or start in (0, choice.prompt_tokens, asked, *earlier_ends):
        return start, True
    overlaps = any(0 < other - start <= _MAX_SURPLUS for other in earlier_ends if other != end)
    return start, choice.cuts_drafts and not overlaps
