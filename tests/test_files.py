"""Inputs and Pipelines as people save them."""

import json

import pytest

from handlers import Item
from tuplegrid import Invalid
from tuplegrid.files.pipeline import load
from tuplegrid.files.source import Source
from tuplegrid_space.entry import decode, encode

PEOPLE = [{"id": "007", "name": "Zoë, Ann"}, {"id": "8", "name": "Bo"}]
LINES = [json.dumps(person, ensure_ascii=False) for person in PEOPLE]


def read(tmp_path, content, name="input", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source = Source(str(tmp_path / name), **options)
    with source.locating_errors():
        return list(source)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
        json.dumps(PEOPLE),
        "\ufeff" + json.dumps(PEOPLE, indent=2, ensure_ascii=False),
        'id,name\n007,"Zoë, Ann"\n8,Bo',
        'id, name\r007, "Zoë, Ann"\r8, Bo\r',
        "\ufeffid;name\r\n\r\n007;Zoë, Ann\r\n;\r\n8;Bo\r\n",
        "id\tname\t\n007\tZoë, Ann\t\n8\tBo\t\n",
        "sep=|\nid|name\n007|Zoë, Ann\n8|Bo\n",
        "Staff list;\nAs of March;\n;\nid;name\n007;Zoë, Ann\n8;Bo\n",
        'Staff list\n\nid,name\n007,"Zoë, Ann"\n8,Bo\n',
    ],
)
def test_every_spelling_of_a_file_gives_the_same_entries(tmp_path, content):
    assert read(tmp_path, content) == PEOPLE


def test_single_columns_long_lines_exact_numbers_and_named_encodings(tmp_path):
    assert read(tmp_path, "url\nhttp://a/?x=1\n\nhttp://b\n") == [
        {"url": "http://a/?x=1"},
        {"url": "http://b"},
    ]
    entry = {"text": "é" * 200_000, "big": 2**70, "small": 0.1}
    assert (
        read(tmp_path, json.dumps([entry] * 2))
        == read(tmp_path, f"{json.dumps(entry)}\r\n" * 2)
        == [entry] * 2
    )
    assert read(tmp_path, "a\né".encode("cp1252"), encoding="cp1252") == [{"a": "é"}]
    assert read(tmp_path, "") == read(tmp_path, "a,b\n") == read(tmp_path, "[]") == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": }', "line 3: JSON is malformed"),
        ('{"a": 1}\n[1]', "line 2: Expected object, got array"),
        ('[{"a": 1},\n 2]', "line 2: each item of the array must be a JSON object"),
        ('[{"a": 1},\n{"a"', "line 2: this is not one valid JSON array"),
        ("a,b\n1,2\n3,4\n1,2,3", "line 4: this row has 3 cells and the header has 2"),
        ('a,b\n1,2\n"3,4\n5,6', "line 3: a quote is out of place"),
        ('{"a": NaN}', "line 1: .*no NaN or Infinity; write null"),
        ("# Exported today\nurl\na", "line 1: this could be a comment"),
        ("a,a\n1,2", "line 1: two columns are named 'a'"),
        ("a,,c\n1,2,3", "line 2: column 2 has a value and no name"),
        ("http://a\nhttp://b", "line 1: this looks like data"),
        ("name\nSmith, Jo\nDoe, Al", "line 1: the header has one column"),
        ("Full name\nSmith; Jo\nDoe; Al\nRoe; Bo\nPoe; Ed", "line 1: the header has one column"),
        (",count\napple,3\nbanana,4", "line 2: column 1 has a value and no name"),
        ("a,b;c\n1,2;3", "could be the separator"),
        ("a\né".encode("cp1252"), "is not utf-8 text; .* --encoding cp1252"),
        ("a\nb".encode("utf-16-le"), "is not utf-8 text"),
    ],
)
def test_a_broken_or_ambiguous_input_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(Invalid, match=f"input.*{message}"):
        read(tmp_path, content)


def test_a_decimal_comma_is_not_guessed_at():
    with pytest.raises(Invalid, match=r"price.*a number is written like 1234\.5"):
        decode(encode({"N": "1", "Price": "1,234"}), Item, text=True)


HEAD = """apiVersion: tuplegrid.dev/v1alpha1
kind: Pipeline
metadata: {name: p}
spec:
  stages:
    - name: a
      handler: m:f
"""
BOMB = "".join(f"x{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            "      retry: {attempt: 1}",
            r"line 8: spec.stages\[0\].retry.attempt: there is no such field; did you mean 'attempts'",
        ),
        ("      timeout: 30", "line 8: .*timeout: expected str .* such as 30s"),
        ("      rateLimit: 5/day", "line 8: .*not in the right form. .* such as 100/s"),
        ("      concurrency: 0", "line 8: .* from 1 to 1000"),
        (
            "  watermarks:\n    high: 5\n    low: 9",
            r"line 10: spec.watermarks.low: low \(9\) is above high \(5\)",
        ),
        ("      scale: {min: 20}", r"min \(20\) is above max \(10\)"),
        ("      take: {kind: A}\n      write: {kind: A}", "line 9: .* takes exactly what it writes"),
        (
            "      take: {kind: A, where: {s: new}}\n      write: {set: {s: new, t: 1}}",
            "takes exactly what it writes",
        ),
        ("      take: {kind: A, where: {n: {above: 1}}}", "'above' is no test"),
        ("    - {name: a, handler: 'm:g'}", "line 8: .*two stages are named 'a'"),
        ("    - {name: b}", "needs either a handler"),
        ("    - {handler: 'm:g'}", "name: this field is missing"),
        ("      env: [{name: A, value: 1}]", "numbers in quotes"),
        ("      handler: m:g", "line 8: 'handler' is given twice"),
        ("      params: {labels: {yes: 1}}", "line 8: put quotes around the name 'yes'"),
        ("\tbatch: 1", "line 8: this is not valid YAML .* not tabs"),
        (BOMB, "aliases expanded is .*; the limit is 100,000"),
        ("x: &x [*x]", "refers to itself"),
    ],
)
def test_a_bad_pipeline_is_refused_with_its_line_field_and_fix(tmp_path, more, message):
    (tmp_path / "p.yaml").write_text(HEAD + more)
    with pytest.raises(Invalid, match=f"p.yaml.*{message}"):
        load(tmp_path / "p.yaml")


def test_a_pipeline_may_share_its_file_with_other_resources(tmp_path):
    (tmp_path / "p.yaml").write_bytes(
        f"\ufeffkind: ConfigMap\n---\n{HEAD}---\n".replace("\n", "\r\n").encode()
    )
    assert load(tmp_path / "p.yaml").pipeline.space == "p"
