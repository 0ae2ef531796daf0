import json

import pytest

from routelake import InputError
from routelake.rollouts.prompts import Prompt, labels_with_few_values, read_prompts

LABELLED = [Prompt("Add 1, 2; then stop", {"domain": "math"}), Prompt('Say "é"\nagain', {"domain": "prose"})]
CSV = 'prompt,domain\n"Add 1, 2; then stop",math\n"Say ""é""\nagain",prose\n'
RECORDS = [{"prompt": prompt.content, **prompt.labels} for prompt in LABELLED]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / name, **options)

    return read


SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "fenced": lambda text: f"```text\n{text}```\n".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_each_format_reads_the_same_however_it_was_saved(read, save):
    assert read("p.csv", save(CSV)) == read("p.jsonl", save(JSONL)) == LABELLED
    assert read("csv", save(CSV)) == read("jsonl", save(JSONL)) == LABELLED
    assert read("p.txt", save("one, two\n\n{three}\n")) == [Prompt("one, two"), Prompt("{three}")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'Domain;PROMPT \nmath;"Add 1, 2; then stop"\n;\nprose;"Say ""é""\nagain"\n'),
        ("p.CSV", "sep=,\nMy prompts,\n\n" + CSV.replace("domain", "domain,,")),
        ("p.tsv", 'question\tdomain\nAdd 1, 2; then stop\tmath\n"Say ""é""\nagain"\tprose\n'),
        ("p.json", json.dumps(RECORDS, indent=2)),
        ("p.jsonl", JSONL.replace("prompt", "Prompt")),
    ],
)
def test_other_delimiters_headers_and_layouts(read, name, content):
    assert read(name, content) == LABELLED


def test_chats_bare_strings_and_other_values_in_json(read):
    chat = [{"role": "user", "content": "hi"}]
    lines = [{"messages": chat, "level": 3, "tags": ["a"], "none": None}, "a\u2028b"]
    found = read("p.jsonl", "\n".join(json.dumps(line, ensure_ascii=False) for line in lines))
    assert found == [Prompt(chat, {"level": "3", "tags": '["a"]'}), Prompt("a\u2028b")]


def test_options_name_the_column_and_the_encoding(read):
    assert read("p.csv", "Frage;text\nWas é?;x\n".encode("cp1252"), column="frage", encoding="cp1252") == [
        Prompt("Was é?", {"text": "x"})
    ]


def test_a_byte_order_mark_outranks_the_named_encoding_and_nothing_else_does(read):
    assert read("p.txt", "é".encode("utf-8-sig"), encoding="cp1252") == [Prompt("é")]
    assert read("p.txt", "一二\n".encode("utf-16-le"), encoding="utf-16-le") == [Prompt("一二")]
    with pytest.raises(InputError, match="--encoding"):  # its first bytes look like big-endian text
        read("p.txt", "一二\n".encode("utf-16-le"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n\n", "holds no prompts"),
        ("p.txt", b"ok\ncaf\xe9\n", "line 2 is not utf-8; .* --encoding"),
        ("p.txt", b"ok\nno\0\n", "line 2 holds a NUL"),
        ("p.xlsx", b"PK\x03\x04", "a workbook"),
        ("p.csv", "a,b\n1,2\n", "no header names a column 'prompt'"),
        ("p.csv", "prompt\nfine\none, two\n", "line 3 has 2 cells"),
        ("p.csv", 'prompt\nfine\n"open\nnext\n', "the row at line 3 is not valid CSV"),
        ("p.csv", "prompt,domain\n,math\n", "line 2: 'prompt' is empty"),
        ("p.csv", "prompt,a,A\nx,1,2\n", "two columns are named 'a'"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"body": "b"}\n', "line 2: .* --prompt-column"),
        ("p.jsonl", '{"prompt": 5}', "must be text"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_only_labels_with_few_values_are_rolled_up():
    prompts = [Prompt("p", {"id": str(n), "domain": str(n % 3), "answer": str(n % 50)}) for n in range(100)]
    assert labels_with_few_values(prompts) == ["domain"]
    assert labels_with_few_values(prompts[:10]) == ["domain"]
