"""What every kind of file promises."""

import os
import pickle
import shutil

import numpy as np
import pytest
import s3_server
import writers
from helpers import alone, assert_identical, in_order, on_hosts, run_python
from writers import KINDS, PADDING, corpus, documents_in, documents_of

import dethost
from dethost import BlockShuffle, DataError, Loader, LoaderOptions
from dethost.formats import index, index_reader
from dethost.sources.source import reader_of
from dethost.storage import files

DOCUMENTS = corpus()
WITHOUT_TENSORFLOW = [kind for kind in KINDS if kind not in ("tfrecord", "array_record")]
INDEXED = ["jsonl", "gzip", "tfrecord", "bare"]


@pytest.fixture(scope="module")
def s3():
    with s3_server.serve() as proxy:
        yield proxy


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def folder(tmp_path, cache_dir):
    return tmp_path / "data [1]"


def shuffled(source, shuffle=True, **options):
    options = {"global_batch_size": 24, "seed": 0, "num_epochs": 1, "padding": PADDING, **options}
    return Loader(source, shuffle=shuffle, **options)


def bucket_for(request):
    return f"b{abs(hash(request.node.name))}"


def check_shuffles(source):
    for shuffle in (True, BlockShuffle(16, 2, 4)):
        loader = shuffled(source, shuffle)
        order = np.concatenate([loader.plan.indices(step) for step in range(len(loader))])
        assert documents_in(on_hosts(loader, 2)) == [DOCUMENTS[n] for n in order if n >= 0]


def test_examples_shuffles_and_selections(kind, folder):
    source = writers.write(kind, folder, DOCUMENTS)[1](folder)
    assert documents_of(source) == DOCUMENTS
    assert documents_of([source[-1], source[100]]) == [DOCUMENTS[-1], DOCUMENTS[100]]
    check_shuffles(source)
    assert documents_of(source.select([250, 3, 3])) == [DOCUMENTS[n] for n in (250, 3, 3)]
    short = [n for n, tokens in enumerate(DOCUMENTS) if len(tokens) < 4]
    assert source.find(dethost.numpy_fn(lambda e: len(e["tokens"]) < 4)).tolist() == short
    assert len(source.filter(lambda e: len(e["tokens"]) < 4)) == len(short)
    assert documents_of(pickle.loads(pickle.dumps(source))) == DOCUMENTS


def test_tables_too_large_for_memory(kind, folder, monkeypatch):
    monkeypatch.setattr(index_reader, "_MAX_ENTRIES_IN_MEMORY", 0)
    monkeypatch.setattr(files, "_MAX_TABLE_BYTES_IN_MEMORY", 0)
    check_shuffles(writers.write(kind, folder, DOCUMENTS)[1](folder))


def test_an_example_belongs_to_whoever_gets_it(kind, folder):
    source = writers.write(kind, folder, DOCUMENTS)[1](folder)
    one, twin = source.__getitems__([5, 5])
    one["tokens"][0] = 0
    assert documents_of([twin, source[5]]) == [DOCUMENTS[5]] * 2


def test_on_a_bucket(kind, folder, s3, request):
    _, opener = writers.write(kind, folder, DOCUMENTS[:70])  # moto is slow.
    source = opener(s3.upload_tree(folder, bucket_for(request)))
    check_shuffles(source)
    local = opener(folder)
    assert (source.identity, reader_of(source).fingerprint) == (
        local.identity,
        reader_of(local).fingerprint,
    )


def test_on_a_web_server(kind, folder):
    folder = folder.with_name("data")
    _, opener = writers.write(kind, folder, DOCUMENTS)
    with s3_server.serve_files(folder.parent) as server:
        assert documents_of(opener(f"{server.url}/data")) == DOCUMENTS


def test_workers_give_the_same_and_tensorflow_is_never_imported(folder):
    for kind in WITHOUT_TENSORFLOW:
        writers.write(kind, folder / kind, DOCUMENTS)
    writers.array_record(folder / "raw.arrayrecord", DOCUMENTS, lambda x: str(x).encode())
    writers.tfrecord(folder / "raw.tfrecord", DOCUMENTS)
    code = """
        import concurrent.futures, pathlib, sys
        sys.path.insert(0, sys.argv[1])
        import dethost, numpy as np, writers
        folder = pathlib.Path(sys.argv[2])

        @dethost.numpy_fn
        def checked(example):
            assert "tensorflow" not in sys.modules
            return {"tokens": np.asarray(example["tokens"], np.int32)}

        def opened(kind):
            return writers.LAYOUTS.get(kind, [dethost.FileSource])[-1](folder / kind)

        raw = dethost.numpy_fn(lambda record: {"tokens": [len(record)]})
        sources = [opened(kind) for kind in sys.argv[3:]]
        sources += [dethost.FileSource(path).map(raw) for path in sorted(folder.glob("raw.*"))]
        joined = dethost.concatenate(sources)
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            prepared = joined.prepare(folder / "out", checked, executor=pool)
        joined = dethost.concatenate([joined, prepared])
        for shuffle in True, dethost.BlockShuffle(64, 2, 1):
            runs = [
                writers.documents_in(dethost.Loader(
                    joined, global_batch_size=100, seed=0, num_epochs=1, shuffle=shuffle,
                    preprocess_fn=checked, padding=writers.PADDING,
                    options=dethost.LoaderOptions(num_workers=workers),
                ).iterate(host_id=0, host_count=1))
                for workers in (0, 2)
            ]
            assert runs[0] == runs[1] and len(runs[0]) == 600 * len(sources)
        assert "tensorflow" not in sys.modules
    """
    run_python(code, os.path.dirname(writers.__file__), folder, *WITHOUT_TENSORFLOW)


def test_workers_read_from_a_bucket(folder, s3):
    openers = {
        kind: writers.write(kind, folder / kind, DOCUMENTS[:30])[1] for kind in WITHOUT_TENSORFLOW
    }
    url = s3.upload_tree(folder, "workers")
    source = dethost.concatenate([opener(f"{url}/{kind}") for kind, opener in openers.items()])
    on_workers = shuffled(source, options=LoaderOptions(num_workers=1))
    assert_identical(list(alone(on_workers)), list(alone(shuffled(source))))


def test_workers_parse_by_a_spec(folder):
    kinds = "tfrecord", "array_record"
    parts = [writers.write(kind, folder / kind, DOCUMENTS)[1](folder / kind) for kind in kinds]
    source = dethost.concatenate(parts)
    on_workers = shuffled(source, options=LoaderOptions(num_workers=1))
    assert_identical(list(alone(on_workers)), list(alone(shuffled(source))))


def test_a_state_knows_its_data_and_not_its_place(kind, folder, warnings_logged):
    _, opener = writers.write(kind, folder, DOCUMENTS)
    iterator = alone(shuffled(opener(folder)), start_step=3)
    state, expected = iterator.get_state(), next(iterator)
    moved = alone(shuffled(opener(shutil.copytree(folder, folder.with_name("copy")))))
    moved.set_state(state)
    assert_identical([next(moved)], [expected])
    assert not warnings_logged()
    writers.write(kind, folder.with_name("longer"), [[2 * x[0], *x] for x in DOCUMENTS])
    longer = alone(shuffled(opener(folder.with_name("longer"))))
    if kind != "array_record":  # Its files are padded to 64 KiB, so only the traits differ.
        with pytest.raises(dethost.Error, match="saved with dataset/"):
            longer.set_state(state)
    with pytest.raises(dethost.Error, match="saved with dataset/name"):
        alone(shuffled(opener(folder, name="other"))).set_state(state)


def test_other_content_of_the_same_size_is_noticed(kind, folder, warnings_logged):
    _, opener = writers.write(kind, folder, DOCUMENTS)
    state = alone(shuffled(opener(folder))).get_state()
    writers.write(kind, folder.with_name("other"), [[x[0] + 1, *x[1:]] for x in DOCUMENTS])
    other = opener(folder.with_name("other"))
    if other.identity == opener(folder).identity:
        alone(shuffled(other)).set_state(state)
        assert any("content" in warning for warning in warnings_logged())
    else:  # Compression has given other sizes, or the identity is the content.
        with pytest.raises(dethost.Error, match="saved with dataset/"):
            alone(shuffled(other)).set_state(state)


@pytest.mark.parametrize("change", ["replaced", "time put back", "cut", "deleted"])
def test_a_file_that_changes_is_an_error_that_names_it(kind, folder, change):
    paths, opener = writers.write(kind, folder, DOCUMENTS)
    others, _ = writers.write(kind, folder.with_name("o"), [[x[0] + 1, *x[1:]] for x in DOCUMENTS])
    source, before = opener(folder), paths[1].stat()
    assert documents_of(source) == DOCUMENTS
    paths[1].write_bytes(paths[1].read_bytes()[:-8] if change == "cut" else others[1].read_bytes())
    if change == "time put back":
        os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "deleted":
        paths[1].unlink()
    loader = in_order(source, padding=PADDING)
    if (
        kind in ("gzip", "zstd")
        and change == "time put back"
        and paths[1].stat().st_size == before.st_size
    ):
        assert documents_in(alone(loader)) == DOCUMENTS  # What was decoded is still at hand.
    else:
        with pytest.raises(DataError, match=paths[1].name):
            list(alone(loader))


def test_an_object_that_changes_is_an_error_that_names_it(kind, folder, s3, request):
    paths, opener = writers.write(kind, folder, DOCUMENTS)
    others, _ = writers.write(kind, folder.with_name("o"), [[x[0] + 1, *x[1:]] for x in DOCUMENTS])
    source = opener(s3.upload_tree(folder, bucket := bucket_for(request)))
    s3.put(f"/{bucket}/{paths[1].name}", others[1].read_bytes())
    with pytest.raises(DataError, match=paths[1].name):
        list(source)


def test_a_cut_file_is_refused_at_construction(kind, folder):
    paths, opener = writers.write(kind, folder, DOCUMENTS)
    paths[1].write_bytes(paths[1].read_bytes()[:-5])
    with pytest.raises(DataError, match=paths[1].name):
        opener(folder)


def test_a_missing_shard_is_refused_at_construction(kind, folder):
    paths, opener = writers.write(kind, folder, DOCUMENTS)
    paths[1].unlink()
    with pytest.raises(DataError, match=f"{paths[1].stem}.* is missing"):
        opener(folder)


@pytest.mark.parametrize("kind", INDEXED)
@pytest.mark.parametrize("where", ["beside", "index_dir", "bucket"])
def test_the_command_indexes_once_for_all(
    kind, where, folder, command, s3, request, cache_dir, monkeypatch
):
    _, opener = writers.write(kind, folder, DOCUMENTS)
    place = s3.upload_tree(folder, bucket_for(request)) if where == "bucket" else folder
    options = {"index_dir": folder.with_name("indexes")} if where == "index_dir" else {}
    words = ["--eos-id", writers.EOS, "--dtype", "uint16"] * (kind == "bare")
    words += [word for value in options.values() for word in ("-o", value)]
    status, output, _ = command("index", place, *words)
    assert (status, output[:15]) == (0, "Wrote 3 indexes")
    monkeypatch.delattr(index.Index, "build")
    assert documents_of(opener(place, **options)) == DOCUMENTS
    assert cache_dir.exists() == (where == "bucket")


@pytest.mark.parametrize("kind", INDEXED)
def test_a_corrupt_index_is_built_again(kind, folder, cache_dir):
    _, opener = writers.write(kind, folder, DOCUMENTS)
    opener(folder)
    path = min((cache_dir / "indexes").iterdir())
    sound = path.read_bytes()
    for place in range(16, len(sound), 53):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x10]) + sound[place + 1 :])
        assert documents_of(opener(folder)) == DOCUMENTS, place


@pytest.mark.parametrize("kind", ["jsonl", "tfrecord", "bare", "prepared"])
def test_damage_that_a_checksum_finds_can_become_filler(kind, folder):
    paths, opener = writers.write(kind, folder, DOCUMENTS)
    source, before = opener(folder), paths[1].stat()
    content = bytearray(paths[1].read_bytes())
    content[{"prepared": 2100, "tfrecord": 20}.get(kind, 14)] ^= 1
    paths[1].write_bytes(content)
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    if kind == "tfrecord":  # It holds its own checksums.
        source = opener(folder)
    with pytest.raises(DataError, match=f"{paths[1].name} is damaged"):
        list(source)
    tolerant = in_order(source, padding=PADDING, options=LoaderOptions(max_bad_records=10))
    kept = documents_in(alone(tolerant))
    assert 290 <= len(kept) < 300 and kept == [x for x in DOCUMENTS if x in kept]
