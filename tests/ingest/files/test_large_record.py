import io
import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routelake.ingest.files import json_records, text_chunks
from tests.ingest.engines.test_decoders import seeded, texts, values
from tests.ingest.samples import Sample


def records(text, max_bytes=1 << 20, chunk=7):
    """With every record of more than a few characters taken for a large one."""
    with patch.multiple(json_records, CHUNK=chunk, _LARGE=2), patch.object(text_chunks, "CHUNK", chunk):
        return list(json_records.read_records(io.BufferedReader(io.BytesIO(text.encode())), max_bytes))


@seeded
@given(
    objects=st.lists(st.dictionaries(texts, values | st.just('\\"{é' * 100), max_size=3), max_size=4),
    indent=st.sampled_from([None, 0, 2]),
    separator=st.sampled_from([",", "\n", ""]),
    chunk=st.integers(1, 40),
)
def test_large_records_are_the_same_wherever_the_chunks_end(objects, indent, separator, chunk):
    text = separator.join(json.dumps(each, indent=indent, ensure_ascii=False) for each in objects)
    assert [record.value for record in records(text, chunk=chunk)] == objects


@pytest.mark.parametrize("end", ['"x', '"x\\', '"x", "b": [1, {', ""])
def test_one_that_is_cut_costs_no_other(end):
    found = records(f'{{"{"a" * 99}": {end}\n{{"next": 1}}\n{{"{"a" * 99}": {end}')
    assert [(record.line, record.value) for record in found] == [(1, None), (2, {"next": 1}), (3, None)]
    assert "cut short" in found[0].error and "cut short" in found[2].error


def test_one_past_the_limit_costs_no_other_on_its_line():
    found = records(json.dumps([{"a": 1}, {"a": "x" * 500}, {"a": 2}]), max_bytes=100)
    assert [record.value for record in found] == [{"a": 1}, None, {"a": 2}]
    assert "past the limit of 100 bytes" in found[1].error


@pytest.mark.parametrize(("max_bytes", "status"), [(31 << 20, 1), (33 << 20, 0)])
def test_memory_does_not_grow_with_the_limit(run, cli, tmp_path, monkeypatch, max_bytes, status):
    monkeypatch.setattr(json_records, "_LARGE", 1 << 20)
    unused = {"routed_experts": "A" * (32 << 20)}
    (tmp_path / "in.json").write_text(json.dumps(Sample.make().vllm() | {"other": unused}))
    cli("ingest", tmp_path / "in.json", "--run", "r", "--max-bytes", 9)  # so that no import is left to happen
    tracemalloc.start()
    result = cli("ingest", tmp_path / "in.json", "--run", "r", "--max-bytes", max_bytes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.status, run.request_ids()) == (status, [] if status else ["r"])
    assert peak < 12 << 20
