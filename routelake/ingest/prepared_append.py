"""What a caller says of a reply, and a choice made ready for the writer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines.choice import Choice
from routelake.ingest.wrong_rows.causes import Cause
from routelake.ingest.wrong_rows.row_checker import checker_of
from routelake.lake.format import metadata
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.packing import PackedRows
from routelake.lake.format.segment import UNKNOWN, Segment, build_segment
from routelake.lake.internal import NO_TOKEN_IDS, manifest_of
from routelake.lake.run import Run
from routelake.lake.write.writer_process import AnyWriter

UNCHECKED_TURN = (
    "without token ids, nothing shows that a later turn kept the history, so a request of several turns never becomes "
    "complete: ask the engine for them, with return_token_ids"
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Tags(metadata.Tags):
    """All that the engine's reply cannot know."""

    request_id: str | None = None
    policy_version: int | str | None = None


@dataclass(frozen=True)
class PreparedAppend:
    """A checked and packed call of `Writer.append`, so that a reply's choices are stored all or none."""

    segment: Segment
    token_ids: Any
    keywords: Mapping[str, Any]
    missing: Mapping[Cause, int]  # rows
    is_unchecked_turn: bool

    @property
    def request_id(self) -> str:
        return self.segment.info.request_id

    def append_to(self, writer: AnyWriter) -> None:
        writer.append(self.request_id, self.token_ids, self.segment.rows, **self.keywords)

    def moved(self, manifest: Manifest, request_id: str, start: int, **tags: Any) -> "PreparedAppend":
        """Under another id, and from another position on. Rows that the reply does not reach back to are missing."""
        segment, rows, shift = self.segment, self.segment.rows, start - self.segment.info.start

        def shifted(values: NDArray[Any], filler: Any) -> NDArray[Any]:
            before = np.full((*values.shape[:-1], max(-shift, 0)), filler, values.dtype)
            return np.concatenate([before, values[..., max(shift, 0) :]], -1)

        keywords, missing = {**self.keywords, **tags}, dict(self.missing)
        if shift:
            keywords |= {"start": start, "logprobs": shifted(segment.logprobs, np.nan)}
            if np.ndim(keywords["policy_version"]):
                keywords["policy_version"] = shifted(segment.versions[: len(rows.valid)], UNKNOWN)
            if shift < 0:
                keywords["missing_reason"] = "; ".join(filter(None, [keywords["missing_reason"], Cause.NOT_SENT]))
                missing[Cause.NOT_SENT] = -shift
            rows = PackedRows(shifted(rows.words, 0), shifted(rows.valid, False))
        segment = build_segment(manifest, request_id, self.token_ids, rows, **keywords)
        return replace(self, segment=segment, keywords=keywords, missing=missing)

    def warn(self, run: Run) -> None:
        tally = checker_of(run).tally
        for cause, num_rows in self.missing.items():
            if cause is not Cause.ABORTED:  # the caller asked for that, and the reply says so
                tally.add(cause, f"request {self.request_id!r}: {cause.explain(num_rows)}", num_rows)
        if self.is_unchecked_turn:
            tally.add(NO_TOKEN_IDS, f"request {self.request_id!r}: {UNCHECKED_TURN}")


def prepare(run: Run, request_id: Any, choice: Choice, tags: Tags, phases: bool = True) -> PreparedAppend:
    """Without `phases`, the source does not say where the prompt ends."""
    request_id = validation.text("the request id", request_id)
    try:
        token_ids = None if choice.lacks_length else choice.token_ids()
        rows = checker_of(run).check(request_id, choice, token_ids)
        unchecked = token_ids is None and tags.request_id is not None  # the merge reads this in `missing_reason`
        keywords = metadata.SegmentMetadata.of(
            tags,
            start=rows.start,
            prompt_tokens=choice.prompt_tokens if phases else None,
            cached_tokens=min(choice.cached_tokens, choice.prompt_tokens),
            logprobs=choice.logprobs,
            policy_version=choice.policy_version(rows.start) if tags.policy_version is None else tags.policy_version,
            group=choice.group if tags.group is None else tags.group,
            finish_reason=choice.finish_reason,
            missing_reason="; ".join([*rows.missing, *[NO_TOKEN_IDS] * unchecked]) or None,
        ).keywords()
        if choice.only_prefill:  # its one token is thrown away, and the decode server samples its own
            token_ids = None if token_ids is None else token_ids[: choice.prompt_tokens]
            keywords |= {"final": False, "finish_reason": None, "logprobs": None}
        segment = build_segment(manifest_of(run), request_id, token_ids, rows.experts, **keywords)
        one_of_several = not choice.only_prefill and (rows.follows_a_turn or not tags.final)
        return PreparedAppend(segment, token_ids, keywords, rows.missing, unchecked and one_of_several)
    except InputError as error:
        raise InputError(f"request {request_id!r}: {error}") from None
