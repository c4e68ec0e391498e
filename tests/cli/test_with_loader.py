"""`verify`, `plan` and `locate` with `--loader`."""

import gc
import itertools
import json
import pathlib
import shutil
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest
import writers
from helpers import alone
from PIL import Image

import dethost
from dethost.testing import assert_reproducible
from dethost.verify import fresh_processes

FORMATS = pathlib.Path(__file__).parents[1] / "formats"
JOB = """
import os
import numpy as np, dethost

print("importing")

@dethost.numpy_fn
def tokenize(example):
    tokens = np.frombuffer(example["text"].encode().ljust(4), np.uint8) + SHIFT
    return {"tokens": tokens.astype(DTYPE), "weight": np.float32(len(example["text"]) + SKEW)}

SHIFT, DTYPE, SKEW, SEED = 0, np.int32, 0, 0

def train():
    source = dethost.SequenceSource([{"text": str(n)} for n in range(30)], name="numbers")
    return dethost.Loader(source, global_batch_size=4, seed=SEED, preprocess_fn=tokenize)
"""
_names = itertools.count()


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Writes a module into the current folder, and returns the option that names its `train`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(fresh_processes, "PROCESS_COUNT", 0)

    def write(*parts):
        name = f"job{next(_names)}"
        pathlib.Path(f"{name}.py").write_text("\n".join(map(textwrap.dedent, parts)))
        sys.path_importer_cache.clear()
        return f"--loader={name}:train"

    return write


def messages(result):
    return [f"{finding['kind']}: {finding['message']}" for finding in result["findings"]]


def test_the_program_passes_a_valid_job_and_fails_one_from_a_set(job):
    def run(option):
        arguments = [sys.executable, "-P", "-m", "dethost", "verify", option, "--hosts", "1,2,4"]
        result = subprocess.run(
            [*arguments, "--steps", "5", "--json"], capture_output=True, text=True
        )
        return result.returncode, json.loads(result.stdout)

    status, result = run(job(JOB, "os.write(1, b'noise')"))
    assert (status, result["ok"], len(result["checked"])) == (0, True, 6)
    status, result = run(
        job(JOB, "SKEW = list({'a' * n for n in range(99)}).index('a')").replace(":", ".py:")
    )
    (message,) = messages(result)
    assert status == 1 and "the feature 'weight' differs" in message and "a set" in message


@pytest.mark.parametrize("name", ["verify", "plan", "locate --step 0"])
def test_a_loader_that_cannot_be_had_gets_one_line(command, job, name):
    for option, cause in [
        ("--loader=nowhere:train", "cannot import 'nowhere'"),
        ("--loader=train", "must be MODULE:FUNCTION"),
        (job("def train(:"), "SyntaxError"),
        (job("raise SystemExit(0)"), "SystemExit"),
        (job("train = 3"), "finds no function 'train'"),
        (job("def train(): return [1]"), "must return a dethost.Loader, but returned list"),
        (job("def train(config): pass"), "without arguments, but it needs some"),
        (job("def train(): raise ValueError('two\\nlines')"), "raised ValueError"),
    ]:
        status, out, err = command(*name.split(), option)
        assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("verify LOADER --seed 0", "--seed does not go with --loader"),
        ("plan LOADER --epochs 1", "the function sets num_epochs"),
        ("verify LOADER --hosts 3", "cannot be divided among 3 hosts"),
        ("verify LOADER --steps 0", "--steps"),
        ("verify LOADER --leave-out weight", "Add --write-lock"),
        ("verify LOADER --write-lock x --leave-out wait", "none of the features"),
        ("verify --size 8 --steps 3", "--steps needs --loader"),
        ("plan --size 8 --step 3", "--step needs --loader"),
        ("locate --size 8 --batch-size 2 --at 3", "--at needs --loader"),
        ("locate LOADER --index 30", "from 0 to 29"),
        ("locate LOADER --index 3 --source web", "--source is for a mixture"),
        ("locate LOADER --at web.jsonl", "must be FILE:N"),
        ("locate LOADER --at web.jsonl:1", "in none of the loader's sources"),
    ],
)
def test_options_that_do_not_fit(command, job, arguments, cause):
    status, _, err = command(*arguments.replace("LOADER", job(JOB)).split())
    assert status == 2 and cause in err


def test_a_lock_names_what_has_changed(as_json, job):
    result = as_json("verify", job(JOB), "--hosts", "1-4", "--write-lock", "data.lock")
    assert (result["hosts"], result["skipped"]) == ([1, 2, 4], [3])

    def changes(change, *arguments):
        return messages(
            as_json("verify", job(JOB, change), "--lo", "data.lock", *arguments, status=1)
        )

    assert as_json("verify", job(JOB), "--lock", "data.lock", "--steps", 2)["ok"]
    (message,) = changes("SHIFT = 1", "--steps", 1)
    assert "content changed: The feature 'tokens' has other values at the steps 0-4" in message
    assert "CPU" not in message and "--leave-out 'weight'" in changes("SKEW = 1e-6")[0]
    assert changes("DTYPE = np.int64") == [
        "content changed: At step 0, the feature 'tokens' was int32[4, 4] and is int64[4, 4]."
    ]
    assert changes("SEED = 1")[:2] == [
        "settings changed: seed was 0 and is 1.",
        "order changed: The steps 0-4 hold other examples.",
    ]
    renamed = changes("tokenize = dethost.numpy_fn(lambda x, f=tokenize: {'ids': f(x)['tokens']})")
    assert [text.split("feature ")[1] for text in renamed] == [
        "'ids' is new.",
        "'tokens' is gone.",
        "'weight' is gone.",
    ]


def test_a_feature_that_is_left_out_is_checked_but_not_locked(as_json, job):
    as_json("verify", job(JOB), "--write-lock", "data.lock", "--leave-out", "weight")
    result = as_json("verify", job(JOB, "SKEW = 1"), "--lock", "data.lock")
    assert "The lock leaves out the values of 'weight'." in result["notes"]
    wider = as_json("verify", job(JOB, "SKEW = np.ones(2)"), "--lock", "data.lock", status=1)
    assert "was float32[4] and is float32[4, 2]" in messages(wider)[0]
    before = pathlib.Path("data.lock").read_bytes()
    drawn = (
        "tokenize = dethost.numpy_fn(lambda x, f=tokenize: {**f(x), 'weight': np.random.rand()})"
    )
    arguments = ["--write-lock", "data.lock", "--leave-out", "weight"]
    assert "np.random" in messages(as_json("verify", job(JOB, drawn), *arguments, status=1))[0]
    assert pathlib.Path("data.lock").read_bytes() == before


LABELS = """
import dethost

def train():
    return dethost.Loader(dethost.FileSource(FOLDER), global_batch_size=4, shuffle=False)
"""


def test_a_lock_notices_an_edit_outside_its_steps_and_takes_a_copy(as_json, job):
    def labels(folder, edited):
        pathlib.Path(folder).mkdir()
        lines = (f'{{"label": {int(n in edited)}}}\n' for n in range(10_000))
        pathlib.Path(folder, "a.jsonl").write_text("".join(lines))
        return job(LABELS, f"FOLDER = {folder!r}")

    as_json("verify", labels("first", []), "--write-lock", "data.lock")
    assert as_json("verify", labels("copy", []), "--lock", "data.lock")["ok"]
    edited = labels("edited", range(5000, 5100))
    assert messages(as_json("verify", edited, "--lock", "data.lock", status=1)) == [
        "content changed: The source has another fingerprint, so its data has changed."
    ]
    lock = json.loads(pathlib.Path("data.lock").read_text())
    assert lock.pop("data") == {"": ["8b6b3ad14ff2d7ed"]}
    pathlib.Path("bare.lock").write_text(json.dumps(lock))
    assert "no fingerprint" in as_json("verify", edited, "--lock", "bare.lock")["notes"][0]
    as_json("verify", edited, "--write-lock", "data.lock")
    assert as_json("verify", edited, "--lock", "data.lock")["ok"]


def test_stored_locks(as_json, command, job):
    stored = FORMATS / "loader-lock-1.json"
    assert as_json("verify", job(JOB), "--lock", stored)["ok"]
    text = stored.read_text()
    pathlib.Path("saved").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert as_json("verify", job(JOB), "--lock", "saved")["ok"]
    assert "written with --loader" in command("verify", "--size", 30, "--lock", stored)[2]
    old = command("verify", job(JOB), "--lock", FORMATS / "lock-1.json")
    assert "written without --loader" in old[2]
    for section, value in [
        ("order", {}),
        ("order", {"x": ""}),
        ("batches", {"tokens": 3}),
        ("data", {"": 3}),
    ]:
        pathlib.Path("saved").write_text(json.dumps({**json.loads(text), section: value}))
        assert "is damaged" in command("verify", job(JOB), "--lock", "saved")[2]
    shorter = json.loads(text)
    del shorter["batches"]["tokens"]["3"]
    pathlib.Path("saved").write_text(json.dumps(shorter))
    assert "At step 3" in messages(as_json("verify", job(JOB), "--lock", "saved", status=1))[0]


MIXTURE = """
import numpy as np, dethost

def halves(example):
    tokens = np.int32(example["tokens"])
    if len(tokens) % 5:
        yield from ({"tokens": part} for part in np.array_split(tokens, 1 + len(tokens) % 2))

web = dethost.FileSource("web")
web = web.select(range(len(web) - 1, 0, -1)).prepare("tokens", halves)
code = dethost.TokenSource("code")
sources = {
    "web": web.pack(16, overflow="split"),
    "_c$o$de": dethost.concatenate([code.select([7, 7, 3]), code]).pack(16, method="concat"),
    "stored": code.pack(16, overflow="split").prepare("rows"),
    "unused": code,
}

def train():
    weights = {0: {"web": 7, "_c$o$de": 3}, 100: {"web": 1, "stored": 1}}
    mixture = dethost.Mixture(sources, weights)
    return dethost.Loader(mixture, global_batch_size=10, seed=0, exclude={"web": [2]})
"""


@pytest.fixture
def mixture(job):
    """Returns the option, the loader, and the documents' tokens by file and line or number."""
    documents = [list(range(100 * n + 1, 100 * n + 2 + n % 37)) for n in range(120)]
    pathlib.Path("web").mkdir()
    stored = {}
    for name, in_file in [("a.jsonl", documents[:30]), ("b.jsonl", documents[30:60])]:
        pathlib.Path("web", name).write_text("".join(f'\n{{"tokens": {x}}}\n' for x in in_file))
        stored.update({(name, 2 * n + 2): x for n, x in enumerate(in_file)})
    pathlib.Path("code").mkdir()
    writers.megatron(pathlib.Path("code/c"), documents[60:])
    stored.update({("c.bin", n): x for n, x in enumerate(documents[60:])})
    exec(MIXTURE, names := {})
    return job(MIXTURE), names["train"](), stored


def test_plan_counts_what_the_batches_hold(as_json, command, mixture):
    option, loader, _ = mixture
    sources = as_json("plan", option, "--step", 300)["sources"]
    names = np.concatenate([loader.plan.sources(step) for step in range(300)]).tolist()
    assert [x["drawn"] for x in sources] == [names.count(x["source"]) for x in sources]
    assert [x["share"] for x in sources] == pytest.approx([17 / 30, 0.1, 1 / 3, 0])
    for found in sources[:3]:
        rows = list(loader.source.sources[found["source"]])
        real = np.mean([row["segment_ids"] != 0 for row in rows])
        assert (found["rows"], found["epochs"]) == (len(rows), found["drawn"] / len(rows))
        assert found["fill"] == pytest.approx(real)
        assert found["tokens"] == round(real * 16 * found["drawn"])
    status, out, _ = command("plan", option, "--hosts", 2, "--plot", "plan.png")
    assert status == 0 and "_c$o$de" in out and "Each of 2 hosts reads 5 rows" in out
    assert command("plan", option, "--steps", 10**12, "--plot", "plan.svg")[0] == 0
    assert "_c$o$de" in pathlib.Path("plan.svg").read_text()
    pixels = np.asarray(Image.open("plan.png").convert("RGB"))[:, :550].reshape(-1, 3).tolist()
    assert all(pixels.count(x) > 2000 for x in ([31, 119, 180], [255, 127, 14], [44, 160, 44]))


@pytest.mark.parametrize("last_batch", ["carry", "drop", "pad"])
def test_plan_of_one_source(as_json, job, last_batch):
    settings = {"global_batch_size": 4, "seed": 0, "num_epochs": 3, "last_batch": last_batch}
    option = job(
        "import dethost, numpy as np",
        f"def train(): return dethost.Loader(dethost.ArraySource(np.arange(11)), **{settings})",
    )
    plan = dethost.Plan(11, **settings)
    real = np.cumsum([0, *((plan.indices(step) >= 0).sum() for step in range(plan.num_steps))])
    assert [plan.counts_before(step)[0] for step in range(len(real))] == real.tolist()
    (source,) = as_json("plan", option)["sources"]
    assert (source["drawn"], source["tokens"], source["fill"]) == (real[-1], None, None)


def key_of(row):
    return row["file"].rpartition("/")[2], row["record"]


def test_locate_names_the_line_of_every_token_and_finds_the_way_back(as_json, command, mixture):
    option, loader, stored = mixture
    seen = set()
    for step in (0, 99, 100):
        rows, batch = (
            as_json("locate", option, "--step", step, "--hosts", 2)["rows"],
            loader.batch(step),
        )
        for number, run in itertools.groupby(rows, lambda row: row["row"]):
            pieces, segments = list(run), batch["segment_ids"][number]
            assert pieces[0]["excluded"] == (not batch["mask"][number])
            for segment, piece in enumerate(pieces if batch["mask"][number] else [], 1):
                tokens = batch["tokens"][number][segments == segment].tolist()
                assert set(tokens) <= set(stored[key_of(piece)]) and piece["host"] == number // 5
                assert len(tokens) == piece["stop"] - piece["start"] and segments.max() == len(
                    pieces
                )
                seen.add((piece["source"], piece["unit"]))
        for piece in rows[::3]:
            arguments = ["--hosts", 2, "--epochs", piece["epoch"] + 1]
            place = "{}:{}".format(*key_of(piece))
            assert piece in as_json("locate", option, "--at", place, *arguments)["rows"]
            by_index = ["--index", piece["index"], "--source", piece["source"]]
            assert piece in as_json("locate", option, *by_index, *arguments)["rows"]
    assert seen == {("web", "line"), ("_c$o$de", "document"), ("stored", "document")}
    assert "excluded" in command("locate", option, "--index", 2, "--source", "web")[1]
    assert "Add --source" in command("locate", option, "--index", 2)[2]


def test_locate_finds_all_pieces_of_a_line_or_says_why_none(as_json, command, mixture):
    option, loader, stored = mixture
    for line in range(4, 61, 6):
        result, tokens = as_json("locate", option, "--at", f"web/b.jsonl:{line}"), []
        for row in result["rows"]:
            tokens += loader.source.sources["web"][row["index"]]["tokens"].tolist()
        due = stored["b.jsonl", line]
        assert (set(due) <= set(tokens)) == bool(len(due) % 5) != bool(result["notes"])
    assert "No row holds line 2 of" in command("locate", option, "--at", "a.jsonl:2")[1]
    assert "a blank line is none" in command("locate", option, "--at", "a.jsonl:3")[2]
    rows = as_json("locate", option, "--at", "c.bin:7")["rows"]
    assert len({row["document"] for row in rows if row["source"] == "_c$o$de"}) == 3
    assert [row["step"] for row in rows if row["source"] == "unused"] == [None]


def test_locate_in_other_sources(as_json, job, small):
    writers.write("parquet", pathlib.Path("table"), writers.corpus(30))
    dethost.SequenceSource(range(9)).prepare("odd", lambda n: {"n": n} if n % 2 else None)
    shutil.copytree("odd", "moved")
    option = job(
        f"""
        import dethost
        def train():
            parts = [
                dethost.TfdsSource({small.data_dir!r}, "test[5:]+test[:7]"),
                dethost.FileSource("table"),
                dethost.FileSource("moved"),
                dethost.SequenceSource([1, 2]),
            ]
            source = dethost.concatenate(parts).map(dethost.numpy_fn(lambda _: 0))
            return dethost.Loader(source, global_batch_size=60, shuffle=False, num_epochs=1)
        """
    )
    rows = as_json("locate", option, "--step", 0)["rows"]
    units = [(unit, len(list(run))) for unit, run in itertools.groupby(x["unit"] for x in rows)]
    assert units == [("record", 19), ("row", 30), ("input", 4), ("part 3, index", 2), (None, 5)]
    assert [row["record"] for row in rows[49:55]] == [1, 3, 5, 7, 0, 1]
    for row in (rows[0], rows[30], rows[51]):
        found = as_json("locate", option, "--at", f"{row['file']}:{row['record']}")["rows"]
        assert found == [other for other in rows if other["file"] and key_of(other) == key_of(row)]


def test_a_job_does_not_hold_what_it_has_prepared(tmp_path):
    source = dethost.SequenceSource([1, 2])
    held, prepared = weakref.ref(source), source.prepare(tmp_path / "stored")
    del source
    gc.collect()
    assert held() is None and len(
        next(alone(dethost.Loader(prepared, global_batch_size=2, seed=0)))
    )


ROUNDS = """
import numpy as np, dethost

def train():
    sources = {name: dethost.ArraySource({"x": np.arange(90.0)}) for name in "ab"}
    mixture = dethost.Mixture(sources, {0: {"a": 3, "b": 1}, 8: {"b": 1}})
    shuffle = dethost.BlockShuffle(4, 2, 2)
    return dethost.Loader(mixture, global_batch_size=4, seed=0, shuffle=shuffle)
"""


def test_the_commands_take_a_mixture_in_blocks(as_json, command, job):
    as_json("verify", job(ROUNDS), "--hosts", "1,2,4", "--write-lock", "data.lock")
    assert as_json("verify", job(ROUNDS), "--lock", "data.lock")["ok"]
    as_json("verify", job(ROUNDS.replace("4, 2, 2", "2, 4, 2")), "--lock", "data.lock", status=1)
    rows = [x for step in range(3) for x in as_json("locate", job(ROUNDS), "--step", step)["rows"]]
    for line in as_json("plan", job(ROUNDS), "--step", 3)["sources"]:
        assert line["drawn"] == sum(row["source"] == line["source"] for row in rows)
    by_index = ["--index", rows[5]["index"], "--source", rows[5]["source"]]
    assert as_json("locate", job(ROUNDS), *by_index)["rows"] == [rows[5]]
    status, out, _ = command("plan", job(ROUNDS), "--plot", "plan.png")
    assert status == 0 and "in rounds of 4 steps" in out


NEW_ORDER = """
import numpy as np, dethost
from dethost.planning.order import Cells, Order
from dethost.sources.mixture import SourceGroup

class TurnsPlan(Order):
    "Two sources of 5 examples take turns, row by row."

    def cells(self, step, count, rows):
        draws, sources = np.divmod(self.positions(step, count, rows), 2)
        return Cells(draws % 5, draws // 5, sources)

    def counts_before(self, step):
        return [self.schedule.position(step) // 2] * 2

    def place_of(self, source, index, epoch):
        return self.schedule.place(2 * (5 * epoch + index) + source)

class Turns(SourceGroup):
    def make_order(self, settings):
        return TurnsPlan(self.sizes, **settings)

PREPROCESS = None

def train():
    sources = {name: dethost.ArraySource({"x": np.arange(5.0)}) for name in "ab"}
    settings = {"global_batch_size": 4, "seed": 0, "exclude": {"b": [3]}}
    return dethost.Loader(Turns(sources), preprocess_fn=PREPROCESS, **settings)
"""


def test_verify_takes_a_new_order(as_json, job):
    as_json("verify", job(NEW_ORDER), "--hosts", "1,2,4", "--write-lock", "data.lock")
    assert as_json("verify", job(NEW_ORDER), "--lock", "data.lock")["ok"]
    faulty = job(NEW_ORDER, "PREPROCESS = dethost.numpy_fn(lambda _: {'x': np.random.rand()})")
    (message,) = messages(as_json("verify", faulty, status=1))
    assert "source 'a', index 0" in message and "the global np.random" in message


def test_assert_reproducible_takes_a_new_order(job):
    namespace = {"__name__": "new_order"}
    exec(NEW_ORDER, namespace)
    assert_reproducible(namespace["train"], host_counts=[2, 4])


def test_plan_takes_a_new_order(as_json, command, job):
    sources = as_json("plan", job(NEW_ORDER), "--step", 5)["sources"]
    assert [(x["source"], x["drawn"], x["epochs"]) for x in sources] == [("a", 10, 2), ("b", 10, 2)]
    status, out, _ = command("plan", job(NEW_ORDER), "--plot", "plan.png")
    assert status == 0 and "turnsplan of 2 sources" in out.lower()


def test_locate_takes_a_new_order(as_json, job):
    rows = as_json("locate", job(NEW_ORDER), "--step", 4)["rows"]
    assert [(row["source"], row["index"], row["epoch"], row["excluded"]) for row in rows] == [
        ("a", 3, 1, False),
        ("b", 3, 1, True),
        ("a", 4, 1, False),
        ("b", 4, 1, False),
    ]
    by_index = ["--index", 3, "--source", "b", "--epochs", 2]
    assert as_json("locate", job(NEW_ORDER), *by_index)["rows"][1] == rows[1]


ORDERS = """
import numpy as np, dethost

EXAMPLES = [{"tokens": [n] * (1 + n % 8), "notes": {"n": [n]}} for n in range(40)]
SOURCE = dethost.SequenceSource(EXAMPLES)
LENGTHS = [{"tokens": n} for n in (2, 8, 99)]
BUCKETS = dethost.Buckets.by_length(SOURCE, LENGTHS, batch_sizes=[8, 4, 1])
BLEND = dethost.Mixture({"a": SOURCE, "b": SOURCE.select(range(5))}, epochs={"a": 1, "b": 2})
PADDING = dethost.Padding({"tokens": [8]}, side="left")

def train():
    return dethost.Loader(DATA, global_batch_size=4, seed=0, host_keys=["notes"], **SETTINGS)
"""


@pytest.mark.parametrize(
    ("data", "settings", "name"),
    [
        ("BUCKETS", "num_epochs=1", "tokens=8"),
        ("BUCKETS", "repeats=2", "tokens=2"),
        ("BLEND", "padding=PADDING", "b"),
        ("BLEND", "padding=PADDING, repeats=2, shuffle=dethost.BlockShuffle(2, 2)", "b"),
    ],
)
def test_the_commands_take_buckets_blends_and_repeats(job, as_json, command, data, settings, name):
    option = job(ORDERS, f"DATA, SETTINGS = {data}, dict({settings})")
    assert as_json("verify", option, "--hosts", "2,4", "--write-lock", "lock.json")["ok"]
    assert as_json("verify", option, "--lock", "lock.json")["ok"]
    assert command("plan", option, "--hosts", 2, "--plot", "plan.png")[0] == 0
    found, *later = as_json("locate", option, "--source", name, "--index", 3, "--hosts", 2)["rows"]
    assert [row["epoch"] for row in later] == ([1] if data == "BLEND" else [])
    rows = as_json("locate", option, "--step", found["step"], "--hosts", 2)["rows"]
    assert rows[found["row"]] == found
    copies = [row for row in rows if (row["source"], row["index"], row["epoch"]) == (name, 3, 0)]
    assert len(copies) == (2 if "repeats" in settings else 1)


def test_plan_shows_each_buckets_examples_steps_and_padding(job, as_json, command):
    option = job(ORDERS, "DATA, SETTINGS = BUCKETS, dict(num_epochs=2)")
    fields = ("bucket", "examples", "batch_size", "steps", "filler", "padding")
    assert [[line[x] for x in fields] for line in as_json("plan", option)["buckets"]] == [
        ["tokens=2", 10, 8, 4, 12, 1 - 1.5 / 2],
        ["tokens=8", 30, 4, 16, 4, 1 - 5.5 / 8],
        ["tokens=99", 0, None, 0, 0, None],
    ]
    _, text, _ = command("plan", option, "--hosts", 4)
    assert "40 examples in 3 buckets" in text and "31.2%" in text and "1 or 2 rows" in text
    status, _, error = command("plan", option, "--hosts", 8)
    assert status == 2 and "In the bucket 'tokens=8'" in error
