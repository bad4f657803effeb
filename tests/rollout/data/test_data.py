import csv
import datetime
import decimal
import gzip
import io
import json
import random
from fractions import Fraction

import pyarrow
import pyarrow.parquet
import pytest

from offbeat import ConfigError, DataError
from offbeat.configs.sections.data import DataConfig
from offbeat.rollout.data import files
from offbeat.rollout.data.dataset import TaskLimits, load_dataset
from offbeat.rollout.data.files import read_rows
from offbeat.rollout.data.order import interleaved, task_order
from offbeat.rollout.data.prompts import Prompter
from offbeat.rollout.data.rows import unpack_row
from offbeat.rollout.data.tasks import make_task
from offbeat.rollout.rewards.spec import check_answers
from tests.support.running import ROOT
from tests.support.tiny import VOCAB_SIZE

ROWS = [{"prompt": 'Say "é", or; 1\nplease', "answer": "1,200"}, {"prompt": "b", "answer": "007"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **options).writerows([rows[0], *map(dict.values, rows)])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def parquet_with(value, kind):
    out, column = io.BytesIO(), pyarrow.array([value], kind)
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "x": column}), out)
    return out.getvalue()


@pytest.fixture(scope="module")
def prompter(model_dir):
    return Prompter(model_dir, {})


@pytest.fixture
def load(tmp_path, prompter):
    def load(name, content=None, context=4096, check=lambda task: None, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
            name = str(tmp_path / name)
        limits = TaskLimits(context, 10, VOCAB_SIZE, check)
        return load_dataset(DataConfig(train=name, **settings), prompter, limits)

    return load


FORMS = {
    "plain.jsonl": JSONL,
    "bom-crlf-gaps.JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "indented.jsonl": "".join("  " + line for line in JSONL.splitlines(keepends=True)),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=0),
    "row-a-line.json": '{"data": [\n' + ",\n".join(JSONL.splitlines()) + "\n]}",
    "broken-after-a-key.json": '{"data":\n' + json.dumps(ROWS) + "}",
    "broken-before-a-colon.json": '{"data"\n:' + json.dumps(ROWS) + "}",
    "pretty-rows.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table(),
    "fenced.csv": f"```csv\n{table()}```\n",
    "excel.csv": "\ufeffsep=;\r\n" + table(separator=";") + ";\r\n",
    "titled.csv": "Questions\nMade in May, by us\n\n"
    + table().replace("prompt,answer", "Prompt , ANSWER"),
    "tabs.tsv": table(separator="\t").encode("utf-16"),
    "quoted.csv.gz": gzip.compress(table(separator="|", quoting=csv.QUOTE_ALL).encode()),
    "plain.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tasks(load, name):
    tasks = load(name, FORMS[name]).train
    expected = [(str(index), row["prompt"], [row["answer"]]) for index, row in enumerate(ROWS)]
    assert [(task.task_id, task.prompt, task.answers) for task in tasks] == expected


def test_a_tsv_cell_may_hold_quoted_lines_of_code(load):
    rows = [{"answer": "1", "prompt": 'def f():\n\treturn "1"'}, {"answer": "2", "prompt": "a\nb"}]
    assert [unpack_row(t.packed_row) for t in load("t.tsv", table(rows, "\t")).train] == rows


def test_a_tsv_with_one_column_is_not_split_at_commas(tmp_path):
    (path := tmp_path / "t.tsv").write_text("prompt\nAdd 1, 2 and 3\n")
    assert [row for _, row in read_rows(path, bool)] == [{"prompt": "Add 1, 2 and 3"}]


def test_random_tables_read_back(load):
    for seed in range(200):
        rng = random.Random(seed)

        def text(rng=rng):
            return "x" + "".join(rng.choices("a ,;|\t\"\n'é", k=rng.randrange(12)))

        rows = [
            {"note": text(), "question": text(), "answer": text()}
            for _ in range(rng.randint(1, 30))
        ]
        content = table(rows, rng.choice(",;|\t"), lineterminator=rng.choice(["\n", "\r\n"]))
        assert [unpack_row(task.packed_row) for task in load("t.csv", content).train] == rows


BAD = [
    ("a.jsonl", JSONL + '{"prompt": "c",\n', r"a.jsonl, line 3, column \d+: not valid JSON"),
    ("a.jsonl", '{"prompt": \n' + JSONL, r"a.jsonl, line \d, column \d+: not valid JSON"),
    ("a.jsonl", JSONL + '{"text": "c"}\n', "line 3 has no column named prompt.*'text'.*prompt_key"),
    ("a.jsonl", JSONL + '"c"\n', "line 3: a row must be a JSON object"),
    ("a.jsonl", '{"prompt": " ", "answer": 1}', "prompt is empty"),
    ("a.jsonl", '{"prompt": 5}', "must be text or a list of messages"),
    ("a.jsonl", '{"prompt": "\\ud800"}', "not valid text"),
    ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "message 1 needs a role"),
    ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "ends with the assistant"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 80 + "]" * 80 + "}", "deeper than the limit"),
    ("a.jsonl", "[" * 100_000, "too deep"),
    ("a.jsonl", "\n\n", "has no rows"),
    ("a.csv", "prompt,answer\n", "has no rows"),
    ("a.csv", "prompt,answer\nok,1\nwell, no,2\n", "line 3 has 3 cells, but the header has 2"),
    ("a.csv", 'prompt,answer\nok,1\n"open,2\nmore,3\n', "line 3: broken quoting"),
    ("a.csv", "prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
    ("a.csv", "prompt,answer\nok,1\ncafé,2\n".encode("cp1252"), "line 3 is not UTF-8"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "Can't read"),
    ("a.csv.gz", gzip.compress(b"prompt\n\xff", mtime=0), "a.csv.gz, line 2 is not UTF-8"),
    ("a.jsonl", (JSONL + '"\ud800a"').encode("utf-16", "surrogatepass"), "line 3 is not UTF-16"),
    ("a.jsonl", JSONL.encode() * 2000 + b'"\xff"', "line 4001 is not UTF-8"),
    ("a.json", b'[\r\n{"prompt":\r\n"\xff"}]', "a.json, line 3 is not UTF-8"),
    ("a.tsv", 'prompt\n"Hi, he said\nTwo plus two\nA nail of 3"\n', "line 2: a quote opens a"),
    ("a.tsv", 'prompt\tanswer\na\t0\n"Hi\t1\nTwo\t4\nA nail of 3"\t3\n', "line 3: a quote opens"),
    ("a.tsv", 'prompt\tanswer\n"Hi, how long?\t3"\n', "line 2: a quote opens"),
    ("a.jsonl", '{"prompt": "a", "__offbeat_type__": "x"}', "row 1 can't be sent to a reward"),
    ("a.parquet", parquet_with([(b"a", 1)], pyarrow.map_("binary", "int8")), "keys must be str"),
    ("a.parquet", parquet_with(2**31 - 1, pyarrow.date32()), "Parquet file: .*(range|magnitude)"),
    ("a" * 300 + ".csv", None, "File name too long"),
    ("a.parquet", b"PAR1 not really", "not a readable Parquet file"),
    ("a.csv", "task,kind\nfirst,math\n2,problem\n3,math\n", "line 2 has no column named prompt"),
    ("~nobody-at-all/a.csv", None, "No file matches"),
    ("a.xlsx", b"PK", "unknown file type"),
    ("folder/none.jsonl", None, "No file matches folder/none.jsonl"),
    ("builtin:smallest", None, "Use builtin:largest"),
    ("nobody/nothing", None, "can't be loaded as a hub data set"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[bad[2] for bad in BAD])
def test_bad_data_is_named(load, name, content, message):
    with pytest.raises(DataError, match=message):
        load(name, content)


def test_numbers_that_are_too_long_for_python(load, tmp_path):
    answer = f"['a', 0x{'f' * 5000}]"
    assert make_task("here", {"prompt": "q", "answer": answer}, 0, DataConfig()).answers == [answer]
    (tmp_path / "task.toml").write_text("version = " + "9" * 5000)
    with pytest.raises(DataError, match=r"Can't read .*task.toml"):
        load(str(tmp_path))


def test_a_row_over_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARS", 100)
    with pytest.raises(DataError, match="line 3 is longer than the limit"):
        load("a.jsonl", JSONL + json.dumps({"prompt": "x" * 100}))


@pytest.mark.parametrize("column", ["reward_model", "reward_spec"])
def test_verl_and_skyrl_rows_reach_the_reward_unchanged(load, column):
    row = {
        "id": 17,
        "prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}],
        column: {"style": "rule", "ground_truth": "72"},
        "extra": {
            "day": datetime.date(2020, 1, 2),
            "raw": b"\xff",
            "price": decimal.Decimal("1.50"),
        },
    }
    (task,) = load("a.parquet", parquet([row]), system_prompt="unused").train
    assert (task.task_id, task.messages, task.answers) == ("17", row["prompt"], ["72"])
    assert unpack_row(task.packed_row) == row


def test_keys_template_and_system_prompt(prompter, model_dir):
    config = DataConfig(
        prompt_key="input.text",
        answer_key="gold",
        system_prompt="Be brief.",
        prompt_template=r"{topic}: {prompt} Use \boxed{answer} or {}.",
    )
    task = make_task(
        "here", {"input": {"text": "{gold}?"}, "gold": 10**30, "topic": "Sums"}, 0, config
    )
    rendered = r"s:Be brief.<|end|>u:Sums: {gold}? Use \boxed{answer} or {}.<|end|>a:"
    assert (prompter.render(task), task.answers) == (rendered, [str(10**30)])
    assert Prompter(model_dir, {"think": True}).render(task) == rendered + "<think>"
    with pytest.raises(DataError, match="no column named topic"):
        make_task("here", {"input": {"text": "q"}, "gold": 1}, 0, config)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (r"{prompt} as \frac{a}{b}, x^{2} or {a, b}", r"q as \frac{a}{b}, x^{2} or {a, b}"),
        ("{Question}: {Option A}", "q: yes"),
        ("Put it in \\boxed{}.", None),
        ("Solve: {}", None),
    ],
)
def test_templates(template, expected):
    row = {"question": [{"role": "user", "content": "q"}], "Option A": "yes"}
    if expected is None:
        with pytest.raises(ConfigError, match="has no field"):
            make_task("here", row, 0, DataConfig(prompt_template=template))
    else:
        assert make_task("here", row, 0, DataConfig(prompt_template=template)).prompt == expected


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.csv", "prompt\nFirst\nQuestion; why?\nLast\n", ["First", "Question; why?", "Last"]),
        ("a.csv", 'id, prompt\n1, "Well, why?"\n', ["Well, why?"]),
        ("a.csv", """prompt\n"[{'role': 'user', 'content': 'Why?'}]"\n""", ["Why?"]),
        ("a.jsonl", '{"prompt": "Mine", "examples": [{"prompt": "Other"}]}', ["Mine"]),
    ],
)
def test_rows_that_invite_a_misreading(load, name, content, prompts):
    assert [task.prompt for task in load(name, content).train] == prompts


def test_an_unclear_or_empty_answer_is_not_guessed(load):
    def check(task):
        check_answers("number", task)

    with pytest.raises(DataError, match=r"line 2: in a file with semicolons, 1.200 may be"):
        load("a.csv", "prompt;answer\nq;1.200\n", check=check)
    with pytest.raises(DataError, match="line 2 has no answer"):
        load("a.csv", "prompt,answer,solution\nq,,Add 1\n", check=check)


def test_prompts_under_at_and_over_the_context(load):
    content = "".join(json.dumps({"prompt": "x" * n}) + "\n" for n in (14, 15, 16))  # and 5 more
    assert load("a.jsonl", content, context=31).longest_episode == 31
    with pytest.raises(DataError, match=r"line 3: the prompt's 21 tokens.*max_prompt_tokens=20"):
        load("a.jsonl", content, context=30)
    dataset = load("a.jsonl", content, context=30, max_prompt_tokens=20)
    assert (len(dataset.train), dataset.skipped) == (2, 1)


def test_globs_lists_and_set_names(load, tmp_path):
    for name in ("p1.jsonl", "p2.jsonl", "odd[1].jsonl"):
        (tmp_path / name).write_text(JSONL)
    dataset = load(f"{tmp_path}/p*.jsonl", eval=[f"{tmp_path}/odd[1].jsonl", "builtin:largest"])
    assert [task.task_id for task in dataset.train] == ["0", "1", "2", "3"]
    assert {name: len(tasks) for name, tasks in dataset.eval_sets.items()} == {
        "odd[1]": 2,
        "largest": 100,
    }


def test_a_hub_layout_loads_through_datasets(load, tmp_path, monkeypatch):
    """`datasets` reads a local folder that is laid out like a hub repository."""
    (tmp_path / "owner/name").mkdir(parents=True)
    (tmp_path / "owner/name/train.parquet").write_bytes(parquet(ROWS))
    (tmp_path / "owner/name/test.parquet").write_bytes(parquet(ROWS[:1]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = load("hf:owner/name", eval={"a": "hf:owner/name", "b": "hf:owner/name@train"})
    assert [len(tasks) for tasks in (dataset.train, *dataset.eval_sets.values())] == [2, 1, 2]


def test_held_out_prompts_never_train(load):
    content = "".join(json.dumps({"prompt": f"q{n % 20}"}) + "\n" for n in range(60))
    split = load("a.jsonl", content, eval_fraction=0.25)
    builtin = load("builtin:largest", eval="builtin:largest")
    assert len(split.eval_sets["held_out"]) == 4 * 3
    for dataset in (split, builtin):
        (held,) = dataset.eval_sets.values()
        assert not {task.prompt for task in held} & {task.prompt for task in dataset.train}


def test_each_epoch_has_every_task_once():
    order = list(map(task_order(list(range(10)), seed=1, shuffle=True), range(20)))
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
    assert order[:10] != list(map(task_order(list(range(10)), 2, True), range(10)))


@pytest.mark.parametrize("seed", range(20))
def test_sets_mix_by_weight_at_every_position(seed):
    rng = random.Random(seed)
    weights = [Fraction(rng.choice([0.1, 0.5, 1, 3, 7])) for _ in range(rng.randint(1, 5))]
    counts = [0] * len(weights)
    for position in range(200):
        index, count = interleaved(weights, position)
        assert count == counts[index]
        counts[index] += 1
        for weight, count in zip(weights, counts, strict=True):
            assert abs(count - (position + 1) * weight / sum(weights)) <= len(weights) / 2


def test_gsm8k_reads_as_it_is(load):
    path = ROOT.parent / "shared/data/gsm8k/train.jsonl"
    if not path.exists():
        pytest.skip("GSM8K is not beside the checkout")
    assert len(load(str(path), check=lambda task: check_answers("number", task)).train) == 7473
