"""Seeded properties of each decoder: what is encoded comes back, and damage gives an InputError or a sound result."""

import copy
import io
import json
import pickle
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import routelake
from routelake import InputError, ModelShape
from routelake.ingest.engines.payload import read_npy
from routelake.ingest.files import json_records, pdtensor, text_chunks
from routelake.ingest.prepared_append import Tags
from routelake.ingest.replies import prepare_all, read_choices
from routelake.ingest.reply_body import ReplyBody
from routelake.ingest.wrong_rows.overshoot import place_rows
from tests.ingest.samples import SMALL, Sample, npy

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
ROUTES = ["vllm", "sglang", "sglang_chat", "fastdeploy"]
SHAPES = [SMALL, ModelShape(61, 256, 8, range(3, 61)), ModelShape(3, 512, 22), ModelShape(2, 2, 1)]

tables = arrays.arrays(
    arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(), arrays.array_shapes(min_dims=3, max_dims=3, max_side=4)
)
texts = st.text(max_size=5) | st.sampled_from(['"routed_experts":"x"', "\\", "data:", "{\n", "abort"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 12) | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    first = draw(st.integers(0, min(len(data), 200)))
    data[first : first + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


@pytest.mark.parametrize("route", ROUTES)
@seeded
@given(shape=st.sampled_from(SHAPES), prompt=st.integers(1, 6), output=st.integers(1, 6), start=st.integers(0, 6))
def test_any_routing_survives_its_engines_encoding(route, shape, prompt, output, start):
    sample, start = Sample.make(prompt * output, prompt, output, shape), min(start, prompt)
    if route == "fastdeploy":
        reply, start = sample.fastdeploy(dtype="u1" if shape.num_experts < 250 else "u2", stale=start % 2), 0
    else:
        reply = getattr(sample, route)(start=start)
    (choice,) = read_choices(json.dumps(reply), shape)
    layers = slice(None) if route == "fastdeploy" else list(shape.moe_layers)
    np.testing.assert_array_equal(choice.experts[:, layers], sample.experts[start:])
    assert place_rows(choice, len(choice.experts), ()) == (start, True)
    assert choice.token_ids().tolist() == sample.prompt + sample.output


def places(value):
    """Every (container, key) in a reply."""
    for key in value if isinstance(value, dict) else range(min(len(value), 1)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", ROUTES)
@settings(seeded, max_examples=20)
@given(value=values)
def test_any_value_in_any_field_is_taken_or_refused_as_input(route, value):
    run = routelake.Lake("memory://decoders").create_run("r", SMALL)
    reply = getattr(Sample.make(), route)()
    owner = reply.get("meta_info") or reply.get("metadata") or reply["choices"][0]
    owner["weight_versions"] = [{"version": "1", "start": 0, "end": 2}, {"version": "2", "start": 2, "end": 4}]
    for container, key in list(places(reply)):
        original, container[key] = container[key], copy.deepcopy(value)
        with suppress(InputError):
            (turn,) = prepare_all(run, read_choices(reply, SMALL), Tags())
            assert turn.segment.info.start + turn.segment.info.num_rows == turn.segment.info.stop - 1
        container[key] = original


@seeded
@given(table=tables, fortran=st.booleans(), protocol=st.integers(2, 5))
def test_any_integer_array_survives_npy_and_pickle(table, fortran, protocol):
    table = np.asfortranarray(table) if fortran else table
    np.testing.assert_array_equal(read_npy(np.frombuffer(npy(table), np.uint8)), table)
    np.testing.assert_array_equal(pdtensor.loads(pickle.dumps(table, protocol)), table)


@settings(seeded, max_examples=300)
@given(data=damaged(tables.map(npy)))
def test_a_damaged_npy_is_refused_or_holds_no_more_than_its_bytes(data):
    with suppress(InputError):
        assert read_npy(np.frombuffer(data, np.uint8)).nbytes < len(data)


@settings(seeded, max_examples=300)
@given(data=damaged(tables.map(pdtensor.dumps)))
def test_a_damaged_pickle_is_refused_or_holds_no_more_than_its_bytes(data):
    with suppress(InputError):
        assert pdtensor.loads(data).nbytes < len(data)


@seeded
@given(
    objects=st.lists(st.dictionaries(texts, values, max_size=3), max_size=4),
    indent=st.sampled_from([None, 0, 2, "\t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    chunk=st.integers(1, 40),
    array=st.booleans(),
)
def test_records_are_the_same_wherever_the_chunks_end(objects, indent, newline, encoding, chunk, array):
    texts = [json.dumps(each, indent=indent, ensure_ascii=False) for each in objects]
    text = "[" + ",\n\n".join(texts) + "]" if array else "\n\n".join(texts)
    file = io.BufferedReader(io.BytesIO(text.replace("\n", newline).encode(encoding)))
    with patch.object(json_records, "CHUNK", chunk), patch.object(text_chunks, "CHUNK", chunk):
        found = list(json_records.read_records(file, 1 << 20))
    lines = np.cumsum([1] + [each.count("\n") + 2 for each in texts]).tolist()
    assert found == [json_records.Record(line, each) for line, each in zip(lines, objects, strict=False)]


@seeded
@given(other=values, indent=st.sampled_from([None, 1]), slashes=st.booleans())
def test_a_key_replaces_its_payload_and_nothing_else(other, indent, slashes):
    reply = {"text": other, "choices": [{"routed_experts": "QU/D"}, {"routed_experts": "REVG"}]}
    data = json.dumps(reply, indent=indent).encode()
    body = ReplyBody(data.replace(b"QU/D", b"QU\\/D") if slashes else data)
    payload = body.reply["choices"][0]["routed_experts"]
    assert (payload.encode() if slashes else bytes(payload)) == b"QU/D"
    assert body.replace([(payload, {"run": "r"})]) == data.replace(b'"QU/D"', b'{"run":"r"}')
