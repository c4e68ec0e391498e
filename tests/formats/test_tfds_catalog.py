"""Opening a TFDS dataset: its versions, its side files, and builders of unusual kinds."""

import errno
import json
import os
import pathlib
import shutil
import uuid

import fsspec
import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import alone, in_order, real, shard_paths

import dethost
from dethost import TfdsSource
from dethost.formats.tfds import Catalog, is_stock
from dethost.sources.source import reader_of
from dethost.testing import FakeBuilder, write_dataset

F = tfds.features


@pytest.fixture(autouse=True)
def _no_bucket(monkeypatch):
    """Keeps TFDS from asking its bucket for metadata, and fails the test that would."""
    asked = []
    monkeypatch.setattr(
        tfds.core.DatasetInfo, "initialize_from_bucket", lambda info: asked.append(info)
    )
    yield
    assert not asked


def in_memory(folder):
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    return url


def ids(source):
    return real(alone(in_order(source, last_batch="pad")))


@pytest.fixture
def fail_on(monkeypatch):
    """Makes all that touches a path fail. File modes would not stop root."""

    def fail(path, code):
        def guarded(call):
            def checked(place, *arguments, **options):
                if str(place).startswith(str(path)):
                    raise OSError(code, os.strerror(code), place)
                return call(place, *arguments, **options)

            return checked

        monkeypatch.setattr("dethost.storage.local.open", guarded(open), raising=False)
        monkeypatch.setattr(os, "scandir", guarded(os.scandir))

    return fail


@pytest.fixture
def versions(tmp_path):
    """A dataset's folder with the version 1.0.0."""
    return pathlib.Path(write_dataset(tmp_path, {"train": 3}).data_dir).parent


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_an_unreadable_later_version_is_not_passed_over(versions, fail_on, code):
    shutil.copytree(versions / "1.0.0", versions / "2.0.0")
    fail_on(versions / "2.0.0", code)
    with pytest.raises(dethost.DataError, match=f"2.0.0.*{os.strerror(code)}"):
        TfdsSource(versions, "train")


def test_a_later_version_on_an_absent_disk_is_not_passed_over(versions):
    (versions / "2.0.0").symlink_to(versions / "unmounted" / "2.0.0")
    with pytest.raises(dethost.DataError, match="2.0.0 is missing"):
        TfdsSource(versions, "train")


def test_what_cannot_be_the_latest_version_stops_nothing(versions, fail_on, warnings_logged):
    for name in ("0.9.0", "2.0.0", "lost+found", "incomplete.3.0.0"):
        (versions / name).mkdir()
    shutil.copytree(versions / "1.0.0", versions / ".snapshot" / "4.0.0")
    (versions / "5.0.0").symlink_to(versions / "1.0.0" / "features.json")
    fail_on(versions / "0.9.0", errno.EIO)
    fail_on(versions / "lost+found", errno.EACCES)
    assert ids(TfdsSource(versions, "train")) == [0, 1, 2]
    (message,) = warnings_logged()
    assert "'lost+found'" in message


def test_a_config_that_fails_is_not_taken_for_absent(versions, fail_on):
    shutil.copytree(versions, versions.with_name("other"))
    fail_on(versions.with_name("other"), errno.EIO)
    with pytest.raises(dethost.DataError, match="other cannot be read"):
        TfdsSource(versions.parent, "train")


def test_a_config_named_like_a_version(versions):
    versions.rename(versions.with_name("3.0.0"))
    assert len(TfdsSource(versions.parent, "train")) == 3


class Coded(F.Scalar):
    """A feature with a file of its own."""

    code = None

    def save_metadata(self, data_dir, feature_name):
        pathlib.Path(data_dir, f"{feature_name}.code").write_text("kept")

    def load_metadata(self, data_dir, feature_name):
        self.code = pathlib.Path(data_dir, f"{feature_name}.code").read_text()


def test_side_files_behind_a_url(tmp_path, warnings_logged):
    names = ["cat", "dog"]
    features = {
        "label": F.ClassLabel(names=names),
        "plain": F.ClassLabel(num_classes=2),
        "a/b": {"c": F.Sequence({"d": F.ClassLabel(names=names)})},
        "steps": F.Dataset({"e": F.ClassLabel(names=names)}),
        "mask": F.LabeledImage(labels=names),
    }
    folder = write_dataset(tmp_path, {"train": []}, features=features).data_dir
    pathlib.Path(folder, "metadata.json").write_text('{"mean": 3}')
    info = Catalog.of(in_memory(folder)).info
    own = info.features
    labels = own["label"], own["a/b"]["c"]["d"], own["steps"]["e"], own["mask"]
    assert [label.names for label in labels] == [names] * 4
    assert (own["plain"].names, info.metadata["mean"]) == (["0", "1"], 3)
    pathlib.Path(folder, "metadata.json").write_text("{")
    assert len(TfdsSource(in_memory(folder), "train")) == 0
    assert not warnings_logged()


def test_a_custom_features_file_behind_a_url(tmp_path):
    folder = write_dataset(tmp_path, {"train": 2}, features={"id": Coded(np.int64)}).data_dir
    assert Catalog.of(in_memory(folder)).info.features["id"].code == "kept"


def test_unreadable_class_names_are_not_hidden(small, fail_on, warnings_logged):
    fail_on(f"{small.data_dir}/label.labels.txt", errno.EACCES)
    TfdsSource(small.data_dir, "train")
    (message,) = warnings_logged()
    assert "label.labels.txt cannot be read" in message and "names of classes" in message


class Counting(tfds.core.GeneratorBasedBuilder):
    # TFDS looks for metadata beside the class, and older versions fail to find a test file.
    pkg_dir_path = tfds.core.Path(__file__).parent
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return self.dataset_info_from_configs(features=F.FeaturesDict({"id": np.int64}))

    def _split_generators(self, dl_manager):
        raise NotImplementedError

    _generate_examples = _split_generators


class Doubling(Counting):
    def _as_dataset(self, *arguments, **options):
        return super()._as_dataset(*arguments, **options).map(lambda e: {"id": 2 * e["id"]})


class Shortening(Counting):
    def as_dataset(self, *arguments, **options):
        return super().as_dataset(*arguments, **options).take(1)


class Configured(Counting):
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="one"), tfds.core.BuilderConfig(name="two"))


@pytest.mark.parametrize(
    ("kind", "method"), [(Counting, None), (Doubling, "_as_dataset"), (Shortening, "as_dataset")]
)
def test_an_override_is_named(tmp_path, warnings_logged, kind, method):
    plain = write_dataset(tmp_path, {"train": 3}, name=kind.name)
    builder = kind(data_dir=tmp_path)
    assert ids(TfdsSource(builder, "train")) == ids(TfdsSource(plain, "train")) == [0, 1, 2]
    named = [message.split(", which")[0] for message in warnings_logged()]
    assert named == ([f"{kind.__name__} overrides `{method}`"] if method else [])
    assert is_stock(plain) and is_stock(builder) == (method is None)


def test_a_builder_without_shards_gets_the_true_cause(tmp_path):
    (shard,) = shard_paths(write_dataset(tmp_path, {"train": 3}, name="counting"))
    shard.unlink()
    with tfds.testing.mock_data(3, data_dir=str(tmp_path)):
        builder = Counting()
        with pytest.raises(dethost.DataError, match="has none.*mock_data.*SequenceSource"):
            TfdsSource(builder, "train")
        examples = list(tfds.as_numpy(builder.as_dataset(split="train")))
        assert len(ids(dethost.SequenceSource(examples))) == 3
    with pytest.raises(dethost.DataError, match=f"has none.*{shard.name} is missing.*mocked"):
        TfdsSource(builder, "train")
    shutil.rmtree(shard.parent)
    with pytest.raises(dethost.DataError, match="has none"):
        TfdsSource(builder, "train")
    with pytest.raises(dethost.Error, match="FakeBuilder has none.*its own `as_dataset`"):
        TfdsSource(FakeBuilder({"train": 3}), "train")


def test_a_mocked_builder_without_metadata_gets_the_true_cause(monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda _: None)
    with (
        tfds.testing.mock_data(policy=tfds.testing.MockPolicy.USE_CODE),
        pytest.raises(dethost.Error, match="has none.*mock_data"),
    ):
        TfdsSource(Counting(), "train")


def test_all_has_one_order_over_several_folders(tmp_path):
    splits = dict.fromkeys("fbhdagce", 1)
    folders = [write_dataset(tmp_path / name, splits).data_dir for name in "ab"]
    merged = TfdsSource(tfds.builder_from_directories(folders), "all")
    assert merged.identity["split"] == "+".join(f"{name}[0:2]" for name in "abcdefgh")
    single = TfdsSource(folders[0], "all")
    assert single.identity["split"] == "+".join(f"{name}[0:1]" for name in splits)


def write_old(root, name, *config):
    """Writes a dataset as TFDS 3 did, with its features in the code alone."""
    written = pathlib.Path(write_dataset(root / "new", {"train": 5}, name=name).data_dir)
    info = json.loads((written / "dataset_info.json").read_text())
    del info["fileFormat"]
    info.pop("features", None)
    if config:
        info["configName"] = config[0]
    (written / "dataset_info.json").write_text(json.dumps(info))
    (written / "features.json").unlink()
    return pathlib.Path(shutil.move(written, root.joinpath(name, *config, "1.0.0")))


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", ["counting", "counting:1.0.0", "configured/two", "configured"])
def test_an_old_dataset_opens_by_name(tmp_path, command, name, is_remote):
    write_old(tmp_path, "counting")
    write_old(tmp_path, "configured", "two")
    root = in_memory(tmp_path) if is_remote else str(tmp_path)
    status, out, _ = command("plan", name, "--data-dir", root, "--json")
    assert status == 0 and json.loads(out)["totals"]["examples"] == 5
    assert ids(TfdsSource(Catalog.named(name, root), "train")) == list(range(5))


@pytest.mark.parametrize(
    ("name", "given"), [("unheard_of",) * 2, ("configured",) * 2, ("counting", "counting//1.0.0")]
)
def test_an_old_dataset_without_a_fitting_class(tmp_path, command, name, given):
    folder = write_old(tmp_path, name)
    status, _, error = command("plan", given, "--data-dir", tmp_path)
    assert status == 2 and "features.save_config(folder)" in error
    F.FeaturesDict({"id": np.int64}).save_config(folder)
    assert command("plan", given, "--data-dir", tmp_path)[0] == 0


@pytest.mark.parametrize("other_size", [4, 5])
def test_traits_tell_the_order_of_folders_and_not_their_place(tmp_path, other_size):
    def traits(*names):
        folders = [tmp_path / name / "small" / "1.0.0" for name in names]
        return reader_of(TfdsSource(tfds.builder_from_directories(folders), "train")).fingerprint

    for name, size in [("a", 4), ("b", other_size)]:
        write_dataset(tmp_path / name, {"train": size})
        write_dataset(
            tmp_path / f"copy of {name}", {"train": size}, shards=2, file_format="parquet"
        )
    assert traits("a", "b") == traits("copy of a", "copy of b") != traits("b", "a")
    assert len(json.dumps(traits("a", "b"))) < 100
    assert (traits("a") == traits("b")) == (other_size == 4)
    assert traits("a") == reader_of(TfdsSource(in_memory(tmp_path / "a"), "train")).fingerprint
