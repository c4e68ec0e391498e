"""How well each shuffle mixes Fashion-MNIST that is sorted by label, and a mixture's sources."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks.data import fashion_arrays
from benchmarks.harness import fresh, spread, table
from dethost.util.lazy import jax, tf

_SIZE, _BATCH, _EPOCHS, _HOSTS = 60_000, 256, 5, 4
_STEPS = _SIZE * _EPOCHS // _BATCH
# As a mixture, the first 6 labels are one source, the next 3 another, and the last a third.
_PARTS = {"a": range(36_000), "b": range(36_000, 54_000), "c": range(54_000, _SIZE)}
_WEIGHTS = {"3, as 6 : 3 : 1": [6, 3, 1], "100, equal": [1] * 100}


def _planned(shuffle: Any, seed: int) -> Iterator[np.ndarray]:
    plan = dethost.Plan(_SIZE, global_batch_size=_BATCH, seed=seed, shuffle=shuffle)
    return map(plan.indices, range(_STEPS))


def _mixture_plan(sizes: dict[str, int], shuffle: Any, seed: int) -> Any:
    sources = {name: dethost.SequenceSource(range(size)) for name, size in sizes.items()}
    mixture = dethost.Mixture(sources)
    return dethost.Loader(mixture, global_batch_size=_BATCH, seed=seed, shuffle=shuffle).plan


def _mixed(shuffle: Any, seed: int) -> Iterator[np.ndarray]:
    plan = _mixture_plan({name: len(part) for name, part in _PARTS.items()}, shuffle, seed)
    for step in range(_STEPS):
        yield plan.indices(step) + [_PARTS[name].start for name in plan.sources(step)]


def _distance_from_weights(weights: list[int], shuffle: Any, seed: int) -> float:
    """Returns how far batches' sources are from the weights, in percent. None draws at random."""
    shares = np.divide(weights, sum(weights))
    if shuffle is None:
        counts = np.random.default_rng(seed).multinomial(_BATCH, shares, _STEPS)
    else:
        plan = _mixture_plan({str(n): 10**6 * x for n, x in enumerate(weights)}, shuffle, seed)
        sources = (plan.sources(step).astype(int) for step in range(_STEPS))
        counts = np.array([np.bincount(each, minlength=len(weights)) for each in sources])
    return 100 * float(np.abs(counts / _BATCH - shares).sum(axis=1).mean() / 2)


def _buffered(hosts: int, seed: int) -> Iterator[np.ndarray]:
    shares = [
        dethost.create_dataset(
            tf.data.Dataset.range(_SIZE),
            split=dethost.get_read_instruction_for_host(
                "train", _SIZE, host_id=host, host_count=hosts
            ),
            batch_dims=[_BATCH // hosts],
            rng=jax.random.fold_in(jax.random.key(seed), host),
            shuffle_buffer_size=10_000,
        ).take(_STEPS)
        for host in range(hosts)
    ]
    return map(np.concatenate, zip(*shares, strict=True))


_ORDERS = {
    "The full shuffle": partial(_planned, True),
    "`BlockShuffle()`": partial(_planned, dethost.BlockShuffle()),
    "A mixture of 3 sources, fully shuffled": partial(_mixed, True),
    "A mixture of 3 sources under `BlockShuffle()`": partial(_mixed, dethost.BlockShuffle()),
    "A buffer of 10,000 on the shares of 4 hosts": partial(_buffered, _HOSTS),
    "A buffer of 10,000 on 1 host": partial(_buffered, 1),
}


def _trained(order: str, seed: int) -> tuple[float, float]:
    """Returns how far batches' labels are from even, and a perceptron's accuracy, in percent."""
    import flax.linen as nn
    import optax

    train, test = fashion_arrays(), fashion_arrays("t10k")
    by_label = train["label"].argsort(kind="stable")
    images, labels = train["image"][by_label].reshape(_SIZE, -1), train["label"][by_label]
    model = nn.Sequential([lambda x: x / 255, nn.Dense(256), nn.relu, nn.Dense(10)])
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, _STEPS))

    @jax.jit
    def step(weights: Any, moments: Any, x: Any, y: Any) -> tuple[Any, Any]:
        def loss(weights: Any) -> Any:
            logits = model.apply(weights, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, moments = optimizer.update(jax.grad(loss)(weights), moments)
        return optax.apply_updates(weights, updates), moments

    weights = model.init(jax.random.key(seed), images[:1])
    moments, distances = optimizer.init(weights), []
    for rows in _ORDERS[order](seed):
        weights, moments = step(weights, moments, images[rows], labels[rows])
        distances.append(np.abs(np.bincount(labels[rows], minlength=10) / _BATCH - 0.1).sum() / 2)
    guesses = model.apply(weights, test["image"].reshape(len(test["image"]), -1)).argmax(-1)
    return 100 * float(np.mean(distances)), 100 * float(np.mean(guesses == test["label"]))


def _print_evenness(runs: int) -> None:
    shuffles = {
        "The full shuffle": True,
        "`BlockShuffle()`": dethost.BlockShuffle(),
        "Independent draws": None,
    }
    rows = []
    for name, weights in _WEIGHTS.items():
        measures = [partial(_distance_from_weights, weights, x) for x in shuffles.values()]
        rows.append([name, *(spread(map(measure, range(runs))) for measure in measures)])
    table("A batch's distance from the weights, %", ["Sources", *shuffles], rows)


def run(runs: int) -> None:
    _print_evenness(runs)
    rows = []
    for order in _ORDERS:
        results = [fresh(partial(_trained, order, seed)) for seed in range(runs)]
        rows.append([order, *map(spread, zip(*results, strict=True))])
    header = ["Order", "Labels' distance from even, %", "Test accuracy, %"]
    table(f"{_EPOCHS} epochs of Fashion-MNIST sorted by label", header, rows)
