import inspect
from dataclasses import dataclass, fields

import pytest

from routelake import Lake, Writer
from routelake.lake.format import commit
from routelake.lake.format.metadata import RequestMetadata, SegmentMetadata
from routelake.lake.format.segment import SegmentInfo
from tests.lake.common import SHAPE, put


def test_every_field_is_a_keyword_of_append_and_every_stored_one_has_its_column():
    assert {each.name for each in fields(SegmentMetadata)} < inspect.signature(Writer.append).parameters.keys()
    assert SegmentMetadata().columns().keys() < {each.name for each in fields(SegmentInfo)} < set(commit.SCHEMA.names)


def test_a_subclasss_shared_fields_are_passed_on_and_its_own_are_not():
    @dataclass(frozen=True, slots=True)
    class Request(RequestMetadata):
        request_id: str

    passed_on = SegmentMetadata.of(Request("a", step=3, start=2), start=4, policy_version=7)
    assert passed_on == SegmentMetadata(step=3, start=4, policy_version=7)


@pytest.mark.parametrize("keyword", ["setp", "source"])
def test_an_unknown_keyword_is_named(tmp_path, keyword):
    with pytest.raises(TypeError, match=keyword):
        put(Lake(tmp_path).create_run("run", SHAPE), "a", **{keyword: 1})
