"""WebDataset's tars, beside the `webdataset` package, GNU tar and `tarfile`."""

import gzip
import io
import json
import lzma
import os
import pathlib
import random
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import s3_server
import writers
from helpers import alone, assert_identical, examples, in_order, on_hosts, real
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import DataError, FileSource
from dethost.errors import ArgumentError
from dethost.formats import index
from dethost.storage.files import FileSet, store_for

TAR_FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
DEEP = "folder.v1/" + "d" * 70 + "/" + "e" * 60
FILES = {
    "README": b"no example",
    "__meta__/a.json": b"{}",
    "a.JPG": bytes(range(256)) * 2,
    "a.seg.png": bytes(1500),
    "a.txt": b"",
    "b.txt": b"only a caption",
    f"{DEEP}/c.jpg": b"c" * 513,
    f"{DEEP}/c.txt": b"far down",
    "größe/猫 path=1.txt": "猫".encode(),
}
EXAMPLES = [
    {"__key__": "a", "jpg": FILES["a.JPG"], "seg.png": bytes(1500), "txt": b""},
    {"__key__": "b", "txt": b"only a caption"},
    {"__key__": f"{DEEP}/c", "jpg": b"c" * 513, "txt": b"far down"},
    {"__key__": "größe/猫 path=1", "txt": "猫".encode()},
]

needs_gnu_tar = pytest.mark.skipif(
    "GNU" not in subprocess.getoutput("tar --version"), reason="GNU tar is not installed"
)
# The package leaves its files to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def tar_of(files, format=tarfile.PAX_FORMAT, **options):
    """`files` has pairs of a name and bytes. None makes a folder."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding="utf-8", **options) as tar:
        for name, content in files:
            header = tarfile.TarInfo(name)
            header.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            header.size = len(content or b"")
            tar.addfile(header, io.BytesIO(content or b""))
    return file.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def numbered(n):
    return {"__key__": f"{n:04}", "cls": b"%d" % n, "jpg": bytes([n % 256]) * (n * 37 % 900)}


def numbered_tar(numbers):
    return tar_of((f"{n:04}.{x}", numbered(n)[x]) for n in numbers for x in ("cls", "jpg"))


def by_the_package(path):
    import webdataset

    samples = webdataset.WebDataset([str(path)], shardshuffle=False)
    return [{k: v for k, v in x.items() if k not in ("__url__", "__local_path__")} for x in samples]


def gnu_tar(folder, *words):
    subprocess.run(["tar", *map(str, words)], cwd=folder, check=True)


@dethost.numpy_fn
def label(example):
    return {"id": int(example["cls"]), "size": len(example["jpg"])}


@pytest.fixture
def folder(tmp_path):
    for n in range(3):
        saved(tmp_path / f"data/{n:05}.tar", numbered_tar(range(40 * n, 40 * n + 40)))
    return tmp_path / "data"


@pytest.mark.parametrize("format", TAR_FORMATS)
def test_tars_of_tarfile_read_as_in_the_package(tmp_path, format):
    files = [("folder.v1", None), *FILES.items(), ("empty.d", None)]
    path = saved(tmp_path / "a.tar", tar_of(files, format, pax_headers={"comment": "global"}))
    assert list(FileSource(path)) == by_the_package(path) == EXAMPLES


@needs_gnu_tar
@pytest.mark.parametrize("format", ["gnu", "oldgnu", "ustar", "posix"])
def test_tars_of_gnu_tar_read_as_in_the_package(tmp_path, format):
    for name, content in FILES.items():
        saved(tmp_path / "files" / name, content)
    names = sorted(os.listdir(tmp_path / "files"))
    path = tmp_path / "a.tar"
    gnu_tar(tmp_path / "files", "--sort=name", f"--format={format}", "-cf", path, *names)
    assert list(FileSource(path)) == by_the_package(path) == EXAMPLES


def test_tars_of_the_packages_writer(tmp_path):
    import webdataset

    written = [*EXAMPLES, {"__key__": "k" * 300, "txt": b"long"}]
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as writer:
        for example in written:
            writer.write(example)
    assert list(FileSource(tmp_path)) == by_the_package(tmp_path / "a.tar") == written


@settings(max_examples=examples(60))
@given(
    keys=st.lists(st.text("ab é=\n\udc80", min_size=1, max_size=140), max_size=5, unique=True),
    format=st.sampled_from(TAR_FORMATS[1:]),
    data=st.data(),
)
def test_what_is_written_is_read(tmp_path_factory, keys, format, data):
    contents = st.binary() | st.sampled_from([bytes(512), bytes(1024), numbered_tar([1])])
    members = st.dictionaries(st.sampled_from(["a", "b.c", "é"]), contents, min_size=1)
    written = {key: data.draw(members) for key in keys}
    files = [(f"{key}.{x}", value) for key in keys for x, value in written[key].items()]
    path = saved(tmp_path_factory.mktemp("tars") / "a.tar", tar_of(files, format))
    assert list(FileSource(path)) == [{"__key__": key, **written[key]} for key in keys]


def test_hidden_files_between_members_are_skipped(tmp_path):
    files = [("d/._a.jpg", b"1"), ("d/a.jpg", b"2"), ("d/._a.txt", b"3"), ("d/a.txt", b"4")]
    source = FileSource(saved(tmp_path / "mac.tar", tar_of(files)))
    assert list(source) == [{"__key__": "d/a", "jpg": b"2", "txt": b"4"}]


def test_columns(tmp_path, folder, warnings_logged):
    path = saved(tmp_path / "a.tar", tar_of(FILES.items()))
    assert list(FileSource(path, columns=["jpg"])) == [{"jpg": x.get("jpg")} for x in EXAMPLES]
    assert FileSource(path, columns=["txt", "__key__"])[0] == {"txt": b"", "__key__": "a"}
    with pytest.raises(ArgumentError, match=r"column 'png'.*'seg.png'"):
        FileSource(path, columns=["png"])
    with pytest.raises(ArgumentError, match="lower case"):
        FileSource(folder, columns=["JPG"])
    assert not warnings_logged()
    assert FileSource(folder, columns=["png"])[0] == {"png": None}
    assert "sampled examples" in warnings_logged()[0]


@pytest.mark.parametrize("format", TAR_FORMATS)
def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path, format):
    content = tar_of(FILES.items(), format)
    end = -(-len(content.rstrip(b"\0")) // 512) * 512
    for size in range(256, end + 1024, 256):
        with pytest.raises(DataError, match=rf"{size}\.tar .*(cut|damaged)"):
            FileSource(saved(tmp_path / f"{size}.tar", content[:size]))
    with pytest.raises(DataError, match=r"truncate -s \+1024"):
        FileSource(saved(tmp_path / "open.tar", content[:end]))
    os.truncate(tmp_path / "open.tar", end + 1024)
    assert list(FileSource(tmp_path / "open.tar")) == EXAMPLES


def test_a_tar_of_0_bytes_among_others_is_refused(folder):
    saved(folder / "failed-download.tar", b"")
    with pytest.raises(DataError, match=r"failed-download\.tar .*cut"):
        FileSource(folder)


WHOLE = numbered_tar(range(30))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (WHOLE + WHOLE, "joined with `cat`"),
        (WHOLE[:5000].ljust(len(WHOLE), b"\0"), "more zeros"),
        (WHOLE[:1024] + bytes(512) + WHOLE[1536:], "header at byte 1024"),
        (WHOLE[:1024] + b"x" + WHOLE[1025:], "header at byte 1024"),
        (tar_of([("a.jpg", b"1"), ("a.JPG", b"2")]), "'jpg' twice in the example 'a'"),
        (tar_of([("a.__key__", b"1")]), "'__key__' twice"),
        (tar_of([("a", b"1")]), "no example"),
        (tar_of([("a.jpg", b"1")], pax_headers={"path": "b.jpg"}), "cannot read"),
        (gzip.compress(WHOLE), "gzip.*gunzip"),
        (lzma.compress(WHOLE), "xz.*decompress it"),
        (writers.zstd(WHOLE), "zstd.*zstd -d"),
        (b"BZh9" * 500, "does not begin as a tar.*decompress it"),
        (b"", "0 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_tar_is_refused_by_name(tmp_path, content, problem):
    with pytest.raises(DataError, match=rf"bad\.tar .*{problem}"):
        FileSource(saved(tmp_path / "bad.tar", content))


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz"])
def test_a_folder_of_compressed_tars_gets_the_way_out(tmp_path, name):
    saved(tmp_path / name, gzip.compress(WHOLE))
    with pytest.raises(DataError, match="gunzip"):
        FileSource(tmp_path)


@needs_gnu_tar
@pytest.mark.parametrize("format", ["gnu", "posix"])
@pytest.mark.parametrize("kind", ["hard link", "symbolic link", "sparse"])
def test_a_member_without_its_bytes_is_refused_until_repacked(tmp_path, kind, format):
    first = saved(tmp_path / "a.wav", b"sound")
    second = tmp_path / "b.wav"
    if kind == "sparse":
        os.truncate(saved(second, b"sound"), 1 << 20)
    else:
        (os.link if kind == "hard link" else os.symlink)(first, second)
    gnu_tar(tmp_path, f"--format={format}", "--sparse", "-cf", "bad.tar", "a.wav", "b.wav")
    with pytest.raises(DataError, match=rf"'b.wav' of .*bad\.tar is .*{kind.split()[-1]}") as error:
        FileSource(tmp_path / "bad.tar")
    advised = str(error.value).split("`")[1].split()[1:]
    gnu_tar(tmp_path, *advised, "-cf", "good.tar", "a.wav", "b.wav")
    assert FileSource(tmp_path / "good.tar")[1] == {"__key__": "b", "wav": second.read_bytes()}


@needs_gnu_tar
def test_tars_that_tar_has_joined_are_read_whole(folder):
    gnu_tar(folder, "--concatenate", "-f", "00000.tar", "00001.tar")
    assert list(FileSource(folder / "00000.tar")) == list(map(numbered, range(80)))


def test_only_scattered_members_draw_a_warning(tmp_path, warnings_logged):
    again = saved(tmp_path / "again.tar", numbered_tar([1, 2, 1]))
    assert list(FileSource(again)) == list(map(numbered, [1, 2, 1]))
    assert not warnings_logged()
    path = saved(tmp_path / "a.tar", tar_of([("a.jpg", b"1"), ("b.jpg", b"2"), ("a.txt", b"3")]))
    assert list(FileSource(path)) == by_the_package(path)
    assert "--sort=name" in warnings_logged()[0]


def reseal(content, header):
    content[header + 148 : header + 156] = b" " * 8
    content[header + 148 : header + 155] = b"%06o\0" % sum(content[header : header + 512])


@pytest.mark.parametrize("format", TAR_FORMATS)
def test_a_fuzzed_tar_is_refused_or_read_as_tarfile_reads_it(tmp_path, format):
    whole = tar_of(FILES.items(), format)
    headers = [at for at in range(0, len(whole), 512) if whole[at + 257 : at + 262] == b"ustar"]
    values = [b"\0", b"\xff" * 12, b"\x80", b"-0000001000", b"77777777777", b"9", b" ", b"/", b"."]
    values += [bytes([kind]) for kind in b"01257gxLKS"]
    rng = random.Random(format)
    outcomes = set()
    for number in range(examples(250)):
        content = bytearray(whole)
        header = rng.choice(headers)
        at = header + rng.choice([0, 124, 132, 156, 345, 512, rng.randrange(1024)])
        value = rng.choice([*values, rng.randbytes(3)])
        content[at : at + len(value)] = value
        if rng.random() < 0.8:
            reseal(content, header)
        path = saved(tmp_path / f"{number}.tar", content)
        try:
            source = FileSource(path)
        except DataError as error:
            outcomes.add("refused" if path.name in str(error) else str(error))
            continue
        outcomes.add("read")
        read = [(x["__key__"], k, v) for x in source for k, v in x.items() if k != "__key__"]
        with tarfile.open(path, ignore_zeros=True, encoding="utf-8") as tar:
            stored = [(x.name, tar.extractfile(x).read()) for x in tar if x.isreg()]
        assert [(f"{key}.{suffix}".lower(), value) for key, suffix, value in read] == [
            (name.lower(), value)
            for name, value in stored
            if name.rpartition("/")[2].find(".") > 0 and not name.startswith("__meta__/")
        ]
    assert outcomes == {"read", "refused"}


def overwrite(path, old, new, *, keeps_time):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keeps_time else 10**9)))


def test_a_shard_that_changes_at_the_same_size_is_an_error(folder):
    source = FileSource(folder)
    overwrite(
        folder / "00001.tar", numbered(60)["jpg"], numbered(60)["jpg"][1:] + b"!", keeps_time=False
    )
    with pytest.raises(DataError, match=r"00001\.tar"):
        source[60]
    assert FileSource(folder)[60]["jpg"].endswith(b"!")


def test_a_damaged_example_is_named_or_masked(folder):
    source = FileSource(folder)
    overwrite(folder / "00001.tar", b"0060.jpg", b"0060.png", keeps_time=True)
    with pytest.raises(DataError, match=r"Example 20 of .*00001\.tar is damaged"):
        source[60]
    options = dethost.LoaderOptions(max_bad_records=1)
    batches = alone(in_order(source, preprocess_fn=label, options=options))
    assert real(batches) == [n for n in range(120) if n != 60]


@pytest.mark.parametrize("shuffle", [True, dethost.BlockShuffle(block_size=4, window=2, lanes=4)])
def test_batches_are_the_same_on_any_hosts_and_from_a_bucket(folder, command, shuffle):
    def loader(files):
        source = FileSource(files)
        return dethost.Loader(source, global_batch_size=24, seed=0, shuffle=shuffle, num_epochs=1)

    expected = list(alone(loader(folder)))
    rows = zip(*(real(expected, name) for name in numbered(0)), strict=True)
    assert sorted(rows) == [tuple(numbered(n).values()) for n in range(120)]
    assert real(expected, "__key__") != sorted(real(expected, "__key__"))
    assert_identical(on_hosts(loader(folder), 2), expected)
    with s3_server.serve() as server:
        url = server.upload_tree(folder, "tars")
        assert command("index", url + "/{00000..00002}.tar")[0] == 0
        server.reset()
        remote = loader(url)
        assert not [x for x in server.log if x["method"] == "GET" and x["path"].endswith(".tar")][
            1:
        ]
        assert_identical(on_hosts(remote, 2), expected)
        batches = alone(remote)
        batches.set_state(alone(loader(folder), start_step=2).get_state())
        assert_identical(list(batches), expected[2:])


def test_views_equal_cut_bytes_and_keep_no_wide_gaps(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        saved(tmp_path / name, rng.bytes(5000))
    with s3_server.serve_files(tmp_path) as server:
        for start in (str(tmp_path), server.url):
            ranges = FileSet(store_for(start), [f"{start}/a", f"{start}/b"], [5000, 5000])
            for lengths in ([100] * 8, [0] * 8, *rng.choice([0, 1, 40, 100], (8, 8))):
                wanted = np.repeat([0, 1], 4), np.tile([0, 100, 200, 4000], 2), np.array(lengths)
                views = ranges.views(*wanted)
                assert [view.tobytes() for view in views] == ranges.cut(*wanted)
                held = {id(x.base): x.base.nbytes for x in views if x.base is not None}
                assert sum(held.values()) <= 1.1 * sum(lengths)


def test_workers(folder):
    shuffle = dethost.BlockShuffle(block_size=4, window=2, lanes=4)
    arguments = {"global_batch_size": 24, "seed": 0, "num_epochs": 1, "shuffle": shuffle}
    loaders = [
        dethost.Loader(
            FileSource(folder), options=dethost.LoaderOptions(num_workers=n), **arguments
        )
        for n in (0, 1)
    ]
    assert_identical(*(list(alone(loader)) for loader in loaders))


def test_derived_sources(folder, tmp_path):
    source = FileSource(folder)
    joined = dethost.concatenate([source.select([7, 100]), FileSource(folder / "00001.tar")])
    assert list(joined) == list(map(numbered, [7, 100, *range(40, 80)]))
    assert list(source.prepare(tmp_path / "prepared")) == list(source)
    small = source.map(label).filter(dethost.numpy_fn(lambda x: x["id"] < 3))
    assert [x["size"] for x in small] == [0, 37, 74]
    mixture = dethost.Mixture({x: FileSource(folder / f"0000{x}.tar") for x in "02"})
    loader = dethost.Loader(mixture, global_batch_size=80, seed=0, preprocess_fn=label)
    assert sorted(loader.batch(0)["id"]) == [*range(40), *range(80, 120)]


def test_a_tensorflow_function(folder):
    tf = pytest.importorskip("tensorflow")

    def parse(x):
        return {"id": tf.strings.to_number(x["cls"], tf.int32), "size": tf.strings.length(x["jpg"])}

    batches = list(alone(in_order(FileSource(folder), preprocess_fn=parse)))
    assert real(batches) == list(range(120))
    assert real(batches, "size") == [len(numbered(n)["jpg"]) for n in range(120)]


def test_locate_names_the_shard_and_the_example(folder, command, tmp_path, monkeypatch):
    code = f"import dethost\nloader = lambda: dethost.Loader(dethost.FileSource({str(folder)!r}), "
    saved(tmp_path / "tar_job.py", f"{code}global_batch_size=8, shuffle=False)".encode())
    monkeypatch.chdir(tmp_path)
    status, printed, _ = command("locate", "--loader", "tar_job.py:loader", "--index", 61)
    assert status == 0, _
    assert "example 21" in printed and "00001.tar" in printed


def test_other_tools_indexes_are_left_alone(folder, as_json, warnings_logged):
    theirs = [saved(folder / x, b"theirs") for x in ("00000.tar.idx", ".nv-meta/index.sqlite")]
    before = set(folder.rglob("*"))
    for place in (folder, f"{folder}/*"):
        assert len(as_json("index", place)["indexes"]) == 3
        assert len(FileSource(place)) == 120
    assert all("dethost_index" in path.parts for path in set(folder.rglob("*")) - before)
    assert {path.read_bytes() for path in theirs} == {b"theirs"}
    assert not warnings_logged()


@pytest.mark.parametrize("name", ["00000.parquet", "00000.jsonl", "00000.json"])
def test_other_data_beside_tars_is_read_with_a_warning(folder, name, as_json, warnings_logged):
    (writers.parquet if "parquet" in name else writers.jsonl)(folder / name, [[1, 2]])
    assert writers.documents_of(FileSource(folder)) == [[1, 2]]
    assert 'format="webdataset"' in warnings_logged()[0]
    saved(folder / "00000_stats.json", json.dumps({"count": 40}, indent=1).encode())
    assert len(as_json("index", folder, "--format", "webdataset")["indexes"]) == 3
    assert len(FileSource(folder, format="webdataset")) == len(FileSource(folder / "*.tar")) == 120


def test_braces(folder):
    def first_keys(pattern):
        return [int(example["__key__"]) for example in FileSource(folder / pattern)][::40]

    assert first_keys("{00000..00002}.tar") == first_keys("0000{0..2}.t*") == [0, 40, 80]
    assert first_keys("{00002..00001}.tar") == first_keys("000{02,01}.tar") == [80, 40]
    assert first_keys("{00..00}00{1,0}.tar") == [40, 0]
    with pytest.raises(DataError, match=r"00003\.tar"):
        first_keys("{00000..00003}.tar")
    with pytest.raises(ArgumentError, match="limit"):
        first_keys("{0..99999999999999999999}.tar")
    saved(folder / "0000{1,2}.tar", numbered_tar([7]))
    assert first_keys("0000{1,2}.tar") == [7]
    saved(folder / "{a,b}/x.tar", numbered_tar([8]))
    assert first_keys("{a,b}") == first_keys("{a,b}/*.tar") == [8]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.arrow", "a.feather"])
def test_csv_and_arrow_get_a_hint_at_their_recipe(tmp_path, name):
    saved(tmp_path / name, b"a,b\n1,2\n")
    for place in (tmp_path, tmp_path / name):
        with pytest.raises(ArgumentError, match=r'"CSV and Arrow" in docs/sources\.md'):
            FileSource(place)
    assert (
        "\n## CSV and Arrow\n"
        in (pathlib.Path(__file__).parents[2] / "docs/sources.md").read_text()
    )


def test_an_index_of_version_1_opens(tmp_path, cache_dir, monkeypatch):
    monkeypatch.delattr(index.Index, "build")
    folder = shutil.copytree(pathlib.Path(__file__).parent / "tar-index-1", tmp_path / "a")
    os.utime(folder / "a.tar", (1, 1))
    assert list(FileSource(folder)) == EXAMPLES
