"""A new format needs only a `Format` and its line in the registry. `Tsv` is a model of one."""

import dataclasses

import numpy as np
import pytest
from helpers import alone

import dethost
from dethost.batching.failures import RowError
from dethost.batching.processors import Processor
from dethost.errors import ArgumentError, DataError
from dethost.formats import registry
from dethost.formats.base import Format
from dethost.formats.index import EntryBuilder, IndexFormat
from dethost.formats.index_reader import IndexedReader
from dethost.formats.shards import file_set
from dethost.storage.files import StoreFile

HEAD_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Tsv(Format):
    """A line of names, and then an example on each line."""

    name = "tsv"
    suffix = r"\.tsv"
    unit = "line"

    header: tuple[str, ...] = ()

    @property
    def index_format(self):
        return IndexFormat(scan, key=".tsv-1")

    def survey(self, store, shards):
        lines = {head.partition(b"\n")[0] for head in file_set(store, shards).heads(HEAD_BYTES)}
        if len(lines) > 1:
            raise DataError(f"The files have different headers: {sorted(lines)}.")
        header = tuple(lines.pop().decode().split("\t"))
        if not set(self.columns or ()) <= set(header):
            raise ArgumentError(f"columns is {self.columns}, but the files have {header}.")
        return dataclasses.replace(self, header=header), shards

    def open(self, files):
        return LineReader(files, self)

    def decoder(self):
        return LineDecoder(self.header, self.columns or self.header)

    def identity(self, shards):
        return {**super().identity(shards), "header": list(self.header)}


def scan(store, shard):
    file = StoreFile(store, shard.path, shard.size)
    builder = EntryBuilder(start=file.seek(file.read(HEAD_BYTES).index(b"\n") + 1))
    while chunk := file.read(1 << 20):
        builder.add(chunk, np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1)
    builder.end_record()
    return builder.entries()


class LineReader(IndexedReader):
    def record_numbers(self, shard, records):
        return records + 2


class LineDecoder(Processor):
    def __init__(self, header, columns):
        self._header = header
        self._columns = columns

    def run(self, raw, keys):
        examples = []
        for row, line in enumerate(raw.data):
            values = line.decode().removesuffix("\n").split("\t")
            if len(values) != len(self._header):
                raise RowError(row, f"it has {len(values)} values.", is_damage=True)
            examples.append({name: values[self._header.index(name)] for name in self._columns})
        return examples


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FORMATS, "tsv", Tsv)
    (tmp_path / "a.tsv").write_text("id\ttext\n0\tzero\n1\tone\n")
    (tmp_path / "b.tsv").write_text("id\ttext\n2\ttwo\nbroken\n4\tfour")
    return tmp_path


def one_pass(source, **options):
    options = dethost.LoaderOptions(**options)
    return dethost.Loader(source, global_batch_size=5, shuffle=False, num_epochs=1, options=options)


def test_a_new_format_is_found_indexed_read_and_masked(folder):
    (batch,) = alone(one_pass(dethost.FileSource(folder, columns=["text"]), max_bad_records=1))
    assert {name: column.tolist() for name, column in batch.items()} == {
        "text": ["zero", "one", "two", "", "four"],
        "mask": [True, True, True, False, True],
    }
    with pytest.raises(DataError, match=r"line 3 of .*b\.tsv.*1 values"):
        dethost.FileSource(folder)[3]


def test_the_command_indexes_a_new_format(folder, as_json):
    assert len(as_json("index", folder)["indexes"]) == 2


def test_a_decoder_that_skips_a_row_never_gives_a_short_batch(folder, monkeypatch):
    run = LineDecoder.run
    monkeypatch.setattr(LineDecoder, "run", lambda *arguments: run(*arguments)[:2])
    with pytest.raises(AssertionError, match="2 examples for 5 rows"):
        one_pass(dethost.FileSource(folder).select([0, 1, 2, 4, 4])).batch(0)


@pytest.mark.parametrize(
    ("member", "problem"), [("decoder", "needs a decoder"), ("index_format", "has not counted")]
)
def test_a_format_that_lacks_a_member_is_told_so(folder, monkeypatch, member, problem):
    monkeypatch.delattr(Tsv, member)
    with pytest.raises(AssertionError, match=problem):
        dethost.FileSource(folder)[0]
