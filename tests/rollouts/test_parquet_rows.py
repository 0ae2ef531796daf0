import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from routelake import InputError
from routelake.rollouts.prompts import Prompt, read_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]
TOOL_CHAT = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "weather"}}]},
    {"role": "tool", "content": "rain", "name": "weather"},
]


def save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), path)
    return path


def test_verls_layout_reads_as_the_same_rows_do_in_json_lines(tmp_path):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": chat,
            "reward_model": {"ground_truth": "2", "style": "rule"},
            "extra_info": {"index": number} | more,
        }
        for number, (chat, more) in enumerate([(CHAT, {}), (TOOL_CHAT, {"tools": ["weather"]})])
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = read_prompts(save(tmp_path / "train.parquet", rows))
    assert found == read_prompts(tmp_path / "p.jsonl")
    assert [prompt.content for prompt in found] == [CHAT, TOOL_CHAT]
    assert found[0].labels == {
        "data_source": "openai/gsm8k",
        "reward_model": '{"ground_truth": "2", "style": "rule"}',
        "extra_info": '{"index": 0}',
    }


def test_messages_that_are_stored_as_json_are_a_chat(tmp_path):
    messages = pa.array(map(json.dumps, TOOL_CHAT), pa.json_())
    table = {"prompt": pa.ListArray.from_arrays([0, 3], messages)}
    assert read_prompts(save(tmp_path / "p.parquet", table)) == [Prompt(TOOL_CHAT)]


def test_each_type_of_column_becomes_text_and_bytes_are_left_out(tmp_path):
    table = {
        "Prompt": pa.array(["hi"], pa.large_string()),
        "domain": pa.array(["math"]).dictionary_encode(),
        "hard": [True],
        "day": [datetime.date(2026, 1, 2)],
        "at": pa.array([1], pa.timestamp("ns")),
        "took": [datetime.timedelta(seconds=2)],
        "price": [decimal.Decimal("1.50")],
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "absent": [None],
        "images": [[{"bytes": b"\x89PNG", "path": "a.png"}]],
        "__index_level_0__": [7],
    }
    labels = {"domain": "math", "hard": "true", "day": "2026-01-02", "at": "1970-01-01 00:00:00.000000001"}
    labels |= {"took": "0:00:02", "price": "1.50", "counts": '{"a": 1}'}
    assert read_prompts(save(tmp_path / "no-suffix", table)) == [Prompt("hi", labels)]


def test_a_folders_shards_are_read_in_order_and_only_as_far_as_the_limit(tmp_path):
    save(tmp_path / "data/train-00001-of-00002.parquet", {"prompt": ["c"], "level": [3]})
    save(tmp_path / "data/train-00000-of-00002.parquet", {"prompt": ["a", "b"]})
    save(tmp_path / ".cache/old.parquet", {"prompt": ["stale"]})
    (tmp_path / "README.md").write_text("A data set")
    assert read_prompts(tmp_path) == [Prompt("a"), Prompt("b"), Prompt("c", {"level": "3"})]

    (tmp_path / "data/train-00001-of-00002.parquet").write_bytes(b"PAR1 and a download that broke off")
    assert read_prompts(tmp_path, limit=2) == [Prompt("a"), Prompt("b")]
    with pytest.raises(InputError, match=r"train-00001-of-00002\.parquet: cannot be read as Parquet"):
        read_prompts(tmp_path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"prompt": ["a", None]}, "row 2: 'prompt' is empty"),
        ({"body": ["a"]}, r"row 1: none of \['body'\] .* --prompt-column"),
        ({"prompt": [[1, 2]]}, "row 1: 'prompt' must be text, or a list of messages"),
        ({"prompt": [b"a"], "question": ["b"]}, "'prompt' holds bytes"),
        ({"prompt": pa.array([], pa.string())}, "holds no prompts"),
    ],
)
def test_a_bad_table_is_named_with_its_row_and_the_cause(tmp_path, table, message):
    with pytest.raises(InputError, match=f"p.parquet.*{message}"):
        read_prompts(save(tmp_path / "p.parquet", table))


def test_a_folder_without_shards_says_so(tmp_path):
    with pytest.raises(InputError, match=r"no \.parquet file"):
        read_prompts(tmp_path)
