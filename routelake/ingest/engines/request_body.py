"""What only the request says: the prompt's ids, the start offset, and which half of disaggregated serving it is."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from routelake.errors import InputError
from routelake.ingest.engines.choice import Choice, count, first_of, is_sequence, member, sequence

_START_FIELDS = [
    ("routed_experts_start_len",),
    ("routed_experts_prompt_start",),
    ("sampling_params", "routed_experts_prompt_start"),
]


def with_request(choices: list[Choice], request: Any) -> list[Choice]:
    """`request` is a body, or the keywords of an `openai` client's call."""
    if request is None:
        return choices

    def field(*path: str) -> Any:
        return first_of(member(request, *path), member(request, "extra_body", *path))

    start = count("the request's start offset", first_of(*(field(*path) for path in _START_FIELDS), 0))
    handover = first_of(field("kv_transfer_params"), field("sampling_params", "extra_args", "kv_transfer_params"))
    choices = [
        replace(
            choice,
            asked_start=start,
            only_prefill=choice.only_prefill
            or (choice.output_tokens < 2 and bool(member(handover, "do_remote_decode"))),
            only_decode=bool(member(handover, "do_remote_prefill")),
        )
        for choice in choices
    ]
    if any(choice.prompt_ids is None for choice in choices):
        with suppress(InputError):  # with images, the engine adds to the prompt's ids
            filled = with_prompts(choices, first_of(field("input_ids"), field("token_ids")))
            for choice in filled:
                choice.token_ids()
            return filled
    return choices


def with_prompts(choices: list[Choice], prompts: Any) -> list[Choice]:
    """Fill in the prompts' ids from one list of them, or from one for each prompt, whose choices follow each other."""
    if prompts is None or all(choice.prompt_ids is not None for choice in choices):
        return choices
    given = sequence("prompt_token_ids", prompts)
    each = given if len(given) and is_sequence(given[0]) else [given]
    if len(choices) % len(each):
        raise InputError(f"prompt_token_ids has {len(each)} prompts for {len(choices)} choices")
    return [choice.with_prompt(each[number * len(each) // len(choices)]) for number, choice in enumerate(choices)]
