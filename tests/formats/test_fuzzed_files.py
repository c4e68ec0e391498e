"""Mangled loose files give the right examples or a dethost error, and nothing else."""

import json
import random

import numpy as np
import pytest
import writers
from helpers import examples
from writers import corpus, documents_of, flat

import dethost

DOCUMENTS = corpus(40)


def mangled(content, rng):
    place = rng.choice([rng.randrange(len(content)), rng.randrange(min(len(content), 64))])
    place = rng.choice([place, place, len(content) - 1 - place])
    junk = rng.choice([rng.randbytes(rng.randint(1, 8)), b"\xff" * 8, bytes(8)])
    return rng.choice(
        [
            content[:place]
            + bytes([content[place] ^ 1 << rng.randrange(8)])
            + content[place + 1 :],
            (content[:place] + junk + content[place + len(junk) :])[: len(content)],
            content[:place] + junk + content[place:],
            content[: place + 1],
        ]
    )


@pytest.mark.parametrize("kind", writers.KINDS)
def test_mangled_files(kind, tmp_path):
    _, opener = writers.write(kind, tmp_path, DOCUMENTS, files=1)
    rng, refused = random.Random(kind), 0
    paths = sorted(tmp_path.iterdir())[:4]
    for case in range(examples(20 if opener is writers.with_spec else 60)):
        path = rng.choice(paths)
        sound = path.read_bytes()
        path.write_bytes(content := mangled(sound, rng))
        try:
            found = list(opener(tmp_path))
        except dethost.Error:
            refused += 1
        else:
            if kind == "jsonl":
                lines = filter(bytes.strip, content.split(b"\n"))
                assert found == list(map(json.loads, lines)), case
            elif kind == "tfrecord":  # One that is cut between records is a shorter file.
                assert documents_of(found) == DOCUMENTS[: len(found)], case
            elif kind in ("gzip", "array_record", "prepared"):  # These have checksums throughout.
                assert documents_of(found) == DOCUMENTS, case
            elif path.suffix == ".idx" and kind == "megatron":
                assert np.array_equal(flat(documents_of(found), int), flat(DOCUMENTS, int)), case
        path.write_bytes(sound)
    assert refused
