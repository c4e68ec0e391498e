"""The recipes of docs/trainers.md: Keras for real, and Tunix and MaxText against stand-ins."""

import os
import pathlib
import pickle
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import dethost

PAGE = pathlib.Path(__file__).parents[1] / "docs/trainers.md"
CURSOR, KERAS, _, TUNIX, MAXTEXT = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
STEPS = 18


def run_keras_job(from_step=None, change=("", "")):
    """Runs 3 epochs of 6 steps, as if an earlier run had died just after saving `from_step`."""
    for folder in pathlib.Path().glob("checkpoints/*"):
        if from_step is None or int(folder.name) > from_step:
            shutil.rmtree(folder)
    job = {"__name__": "job"}
    assert change[0] in KERAS
    exec(CURSOR + KERAS.replace("10, 500, 200", "3, 6, 4").replace(*change), job)
    return SimpleNamespace(**job)


def observe_keras():
    """Runs in a process of its own, since Keras chooses its backend when it is imported."""
    sys.modules.pop("keras", None)  # sitecustomize.py has blocked it.
    sys.modules["tensorflow"] = None
    sys.modules["matplotlib"] = sys.modules["pandas"] = None  # Optional, and slow to import.
    seen = {}
    job = run_keras_job()
    seen["whole"] = job.model.get_weights()
    seen["validation"] = {name: row[-1] for name, row in job.model.history.history.items()}
    seen["evaluation"] = job.model.evaluate(job.Batches(job.test), return_dict=True)
    seen["test_x"] = job.x[900:]
    seen["predictions"] = np.asarray(job.model(job.x[900:]))

    job.keras.utils.set_random_seed(0)
    model = job.keras.Sequential([job.keras.Input([4]), job.keras.layers.Dense(4, "softmax")])
    model.compile("adam", job.loss)
    for step in range(STEPS):
        model.train_on_batch(*job.train.batch(step))
    seen["by hand"] = model.get_weights()

    # With another start, only restored weights can lead to the same end.
    reseeded = ("set_random_seed(0)", "set_random_seed(1)")
    seen["within an epoch"] = run_keras_job(8, reseeded).model.get_weights()
    in_pairs = ('"adam", loss,', '"adam", loss, steps_per_execution=2,')
    seen["at an epoch, in pairs"] = run_keras_job(12, in_pairs).model.get_weights()
    with pytest.raises(dethost.Error) as refusal:
        run_keras_job(8, ("32, seed=0", "32, seed=1"))
    seen["refusal"] = str(refusal.value)
    pathlib.Path("seen").write_bytes(pickle.dumps(seen))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    environment = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(folder)}
    line = [sys.executable, "-P", __file__]
    result = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return pickle.loads((folder / "seen").read_bytes())


@pytest.mark.parametrize("run", ["whole", "within an epoch", "at an epoch, in pairs"])
def test_keras_trains_on_each_batch_once(seen, run):
    for weights, expected in zip(seen[run], seen["by hand"], strict=True):
        np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-6)


def test_keras_refuses_to_resume_with_another_seed(seen):
    assert "seed" in seen["refusal"]


@pytest.mark.parametrize(("run", "prefix"), [("evaluation", ""), ("validation", "val_")])
def test_keras_evaluates_each_example_once(seen, run, prefix):
    labels = seen["test_x"].argmax(axis=1)
    accuracy = np.mean(seen["predictions"].argmax(axis=1) == labels)
    loss = -np.log(seen["predictions"][np.arange(100), labels]).mean()
    assert seen[run][f"{prefix}accuracy"] == pytest.approx(accuracy)
    assert seen[run][f"{prefix}sparse_categorical_crossentropy"] == pytest.approx(loss, rel=1e-5)
    assert seen[run][f"{prefix}loss"] == pytest.approx(loss * 100 / 128, rel=1e-5)


@pytest.fixture
def given():
    """What the recipes leave to the user."""
    import jax

    documents = [{"tokens": np.full(2 + n % 5, n, np.uint16)} for n in range(1, 30)]
    rows = dethost.SequenceSource(documents).pack(8)
    mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    return SimpleNamespace(
        train=dethost.Loader(rows, global_batch_size=4, seed=0),
        test=dethost.Loader(rows, global_batch_size=12, shuffle=False, num_epochs=1),
        mesh=mesh,
        sharding=jax.NamedSharding(mesh, jax.P("data")),
    )


def assert_steps(batches, loader, steps):
    expected = [loader.batch(step)["tokens"].tolist() for step in steps]
    assert [batch["tokens"].tolist() for batch in batches] == expected


def test_the_cursor_starts_again_only_at_a_jump(given):
    recipe = {}
    exec(CURSOR, recipe)
    loader = mock.Mock(wraps=given.train)
    steps = [0, 0, 1, 2, 7, 8]
    assert_steps(map(recipe["Cursor"](loader).batch, steps), given.train, steps)
    assert loader.iterate.call_count == 3


@pytest.fixture
def tunix(given):
    trainer = mock.Mock(config=SimpleNamespace(data_sharding_axis=("data",)))
    exec(CURSOR + TUNIX, vars(given) | {"trainer": trainer})
    return trainer


def test_tunix_hooks_follow_the_trainers_step(given, tunix):
    (hooks,) = tunix.with_data_hooks.call_args.args
    for tunix.iter_steps in (6, 7, 8):
        assert_steps([hooks.load_next_train_batch(tunix)], given.train, [tunix.iter_steps])
        evaluated = []
        while (batch := hooks.load_next_eval_batch(tunix)) is not None:
            evaluated.append(batch)
        assert_steps(evaluated, given.test, range(len(given.test)))


def test_tunix_neither_attends_nor_predicts_across_documents(tunix):
    (model_input,) = tunix.with_gen_model_input_fn.call_args.args
    rows = dethost.SequenceSource([{"tokens": [5, 6]}, {"tokens": [7, 8]}]).pack(6)
    inputs = model_input(dethost.Loader(rows, global_batch_size=1, shuffle=False).batch(0))
    assert inputs["input_mask"].tolist() == [[0, 1, 0, 1, 0, 0]]
    attended = [np.flatnonzero(row).tolist() for row in inputs["attention_mask"][0, :4]]
    assert attended == [[0], [0, 1], [2], [2, 3]]


def test_maxtext_feeds_start_at_the_restored_step(given, monkeypatch):
    maxtext = mock.Mock()
    maxtext.train.get_first_step = lambda model, state: state.step
    maxtext.get_input_data_sharding.return_value = given.sharding
    for name in ("", ".input_pipeline", ".trainers.pre_train", ".utils.sharding"):
        monkeypatch.setitem(sys.modules, f"maxtext{name}", maxtext)
    with mock.patch("absl.app.run") as run:
        exec(CURSOR + MAXTEXT, {"make_loaders": lambda config: (given.train, given.test)})
    run.assert_called_once_with(maxtext.train.main)

    train, test = maxtext.input_pipeline_interface.create_data_iterator(None, given.mesh)
    assert maxtext.train.get_first_step(None, SimpleNamespace(step=6)) == 6
    for step in (6, 7, 8):
        assert_steps([next(train)], given.train, [step])
        test.reset()
        assert_steps(test, given.test, range(len(given.test)))


if __name__ == "__main__":
    observe_keras()
