"""One corpus in each layout, written by the format's own writer where it has one."""

import gzip
import json
import struct

import numpy as np
import pyarrow
import pyarrow.parquet

import dethost

EOS = 9
PADDING = dethost.Padding(shapes={"tokens": [16]})


def corpus(count=300, start=0):
    """A document begins with 1000 plus its index, and ends with EOS."""
    return [[1000 + n, *range(20, 20 + n * 7 % 13), EOS] for n in range(start, start + count)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def jsonl(path, documents):
    compress = {".gz": gzip.compress, ".zst": zstd}.get(path.suffix, bytes)
    path.write_bytes(compress(lines({"tokens": tokens} for tokens in documents)))


def parquet(path, documents):
    column = pyarrow.array(documents, pyarrow.list_(pyarrow.int32()))
    table = pyarrow.table({"tokens": column})
    pyarrow.parquet.write_table(table, path, row_group_size=37, write_page_checksum=True)


def serialized(tokens):
    import tensorflow as tf

    feature = tf.train.Feature(int64_list=tf.train.Int64List(value=tokens))
    return tf.train.Example(features={"feature": {"tokens": feature}}).SerializeToString()


def tfrecord(path, documents, options=None):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), options) as writer:
        for tokens in documents:
            writer.write(serialized(tokens))


def array_record(path, documents, encode=serialized):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for tokens in documents:
        writer.write(encode(tokens))
    writer.close()


def megatron(path, documents, dtype="uint16", *, sentence=5, modes=False):
    """Cuts each document into sequences of up to `sentence` tokens."""
    cut = [[d[at : at + sentence] for at in range(0, len(d), sentence)] for d in documents]
    lengths = np.array([len(each) for own in cut for each in own], "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, cut)], dtype="<i8")
    code = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    tables = lengths.tobytes() + offsets.tobytes() + bounds.tobytes()
    path.with_suffix(".idx").write_bytes(head + tables + bytes(len(lengths) * modes))
    bare(path.with_suffix(".bin"), documents, dtype)


def flat(documents, dtype):
    return np.array([token for tokens in documents for token in tokens], dtype)


def bare(path, documents, dtype="uint16"):
    flat(documents, dtype).tofile(path)


def llm_c(path, documents, magic=(20240520, 1), dtype="uint16"):
    tokens = flat(documents, dtype)
    path.write_bytes(struct.pack("<3i1012x", *magic, len(tokens)) + tokens.tobytes())


def npy(path, documents):
    np.save(path, flat(documents, "uint32"))


def with_spec(files, **options):
    import tensorflow as tf

    return dethost.FileSource(files, features={"tokens": tf.io.VarLenFeature(tf.int64)}, **options)


def ended(files, **options):
    return dethost.TokenSource(files, eos_id=EOS, **options)


# The suffix, the writer, and what opens the files.
LAYOUTS = {
    "jsonl": (".jsonl", jsonl, dethost.FileSource),
    "gzip": (".json.gz", jsonl, dethost.FileSource),
    "zstd": (".jsonl.zst", jsonl, dethost.FileSource),
    "parquet": (".parquet", parquet, dethost.FileSource),
    "tfrecord": (".tfrecord", tfrecord, with_spec),
    "array_record": (".arrayrecord", array_record, with_spec),
    "megatron": (".bin", megatron, dethost.TokenSource),
    "bare": (".bin", bare, lambda files, **options: ended(files, dtype="uint16", **options)),
    "llm.c": (".bin", llm_c, ended),
    "npy": (".npy", npy, ended),
}
KINDS = [*LAYOUTS, "prepared"]


def write(kind, folder, documents, files=3):
    """Returns the files with the tokens, and what opens their folder."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "prepared":
        dethost.SequenceSource([{"tokens": tokens} for tokens in documents]).prepare(folder)
        return sorted(folder.glob("shard-*")), dethost.FileSource
    suffix, writer, opener = LAYOUTS[kind]
    paths = [folder / f"train-{n:05}-of-{files:05}{suffix}" for n in range(files)]
    for number, path in enumerate(paths):
        size = len(documents)
        writer(path, documents[number * size // files : (number + 1) * size // files])
    return paths, opener


def documents_of(examples):
    return [[int(token) for token in example["tokens"]] for example in examples]


def documents_in(batches):
    return [
        row[row != 0].tolist()
        for batch in batches
        for row in batch["tokens"][batch.get("mask", ...)]
    ]
