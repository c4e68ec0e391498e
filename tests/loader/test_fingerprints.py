"""What states and locks notice of data in memory."""

import datasets
import numpy as np
import pytest
from helpers import alone
from PIL import Image

from dethost import ArraySource, Error, Loader, SequenceSource, concatenate, numpy_fn
from dethost.sources.source import reader_of


def iterator(source):
    blank = numpy_fn(lambda example: 0)
    return alone(Loader(source, global_batch_size=2, seed=0, preprocess_fn=blank))


def pictures(folder, *, by_path):
    folder.mkdir()
    paths = [folder / f"{n}.png" for n in range(20)]
    for shade, path in enumerate(paths):
        Image.new("L", (2, 2), shade).save(path)
    images = [str(path) if by_path else path.read_bytes() for path in paths]
    return datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("parts", [1, 20])
def test_a_state_notices_shuffled_images_and_not_moved_ones(
    tmp_path, warnings_logged, by_path, parts
):
    def source(dataset):
        return concatenate([SequenceSource(dataset)] * parts)

    state = iterator(source(pictures(tmp_path / "here", by_path=by_path))).get_state()
    moved = pictures(tmp_path / "there", by_path=by_path)
    iterator(source(moved)).set_state(state)
    assert not warnings_logged()
    iterator(source(moved.shuffle(seed=0))).set_state(state)
    assert ["sampled rows" in text for text in warnings_logged()] == [True]


def test_images_add_nothing_to_what_prepared_folders_compare(tmp_path):
    assert reader_of(SequenceSource(pictures(tmp_path / "a", by_path=True))).fingerprint == {}


def test_the_digest_that_locks_hold_goes_by_the_integers_alone():
    rows = [{"path": f"/data/{n}", "y": n, "x": [n, 7], "weight": n / 3} for n in range(50)]
    columns = {"x": np.array([row["x"] for row in rows]), "y": np.arange(50)}
    digests = {reader_of(x).exact_digest for x in (SequenceSource(rows), ArraySource(columns))}
    assert digests == {"25712e709c5e94cd"}
    assert reader_of(SequenceSource(rows[::-1])).exact_digest not in digests
    assert reader_of(SequenceSource(["a", 0.5])).exact_digest is None


def test_a_state_of_another_row_length_points_to_the_recipe():
    documents = SequenceSource([[1, 2]] * 9)
    state = iterator(documents.pack(4)).get_state()
    with pytest.raises(Error, match=r"length=4.*start_step.*repeats.*Change the row length"):
        iterator(documents.pack(8)).set_state(state)
