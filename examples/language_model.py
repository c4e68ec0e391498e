"""Trains a small transformer on the bytes of a packed mixture, on any number of hosts and devices.

    python examples/language_model.py --work run          # WordNet's glosses, and Python's library
    python examples/language_model.py --work run web='web/*.parquet' books=books.jsonl

The first needs Debian's wordnet-base. Run it again with the same --work and it goes on, on any
topology. On a cluster, add --distributed on every host.
"""

import argparse
import functools
import json
import os
import pathlib
import sysconfig
from collections.abc import Callable, Iterable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tqdm
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dethost
from dethost.checkpoint import IteratorRestore, IteratorSave

# The token before a document's first byte.
START = 256
WORDNET = pathlib.Path("/usr/share/wordnet")

Batch = dict[str, jax.Array]


class Transformer(nn.Module):
    length: int
    width: int = 64
    layers: int = 2

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        tokens, segments = batch["tokens"], batch["segment_ids"]
        x = nn.Embed(START + 1, self.width)(tokens)
        x += nn.Embed(self.length, self.width)(batch["positions"])
        # A token sees the earlier ones of its own document, and none of its neighbours in the row.
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(segments, segments, jnp.equal)
        )
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(2, use_bias=False)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(START + 1)(nn.LayerNorm()(x))


@functools.partial(jax.jit, static_argnums=0)
def summed_loss(model: Transformer, weights: dict, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the loss over all tokens that follow another in their segment, and their number."""
    segments, logits = batch["segment_ids"], model.apply(weights, batch)
    is_target = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] != 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], batch["tokens"][:, 1:])
    return jnp.where(is_target, losses, 0).sum(), is_target.sum()


def evaluate(model: Transformer, weights: dict, batches: Iterable[Batch]) -> tuple[float, int]:
    """Returns the loss for each token, and their number. Filler has no segment, so adds nothing."""
    sums = np.array(
        [jax.device_get(summed_loss(model, weights, batch)) for batch in batches], float
    )
    loss, count = sums.reshape(-1, 2).sum(axis=0)
    return loss / max(count, 1), int(count)


def glosses() -> Iterator[str]:
    for path in sorted(WORDNET.glob("data.*")):
        lines = path.read_text(errors="replace").splitlines()
        yield from (line.partition("| ")[2].strip() for line in lines if "| " in line)


def modules() -> Iterator[str]:
    for path in sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield path.read_text(errors="replace")


def default_files(work: str) -> dict[str, str]:
    """Writes two corpora as JSON Lines, the form in which text is usually handed around."""
    files = {}
    for name, texts in {"glosses": glosses, "python": modules}.items():
        path = pathlib.Path(work, f"{name}.jsonl")
        if jax.process_index() == 0 and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts()))
            partial.rename(path)
        files[name] = str(path)
    multihost_utils.sync_global_devices("the corpora are written")
    return files


def tokenize(example: dict) -> dict | None:
    (text,) = example.values()
    return (
        {"tokens": np.array([START, *text.encode(errors="replace")], np.uint16)} if text else None
    )


def documents_of(
    options: argparse.Namespace,
) -> Iterator[tuple[str, dethost.Source, dethost.Source]]:
    """Yields each corpus's name, its documents to train on, and every 50th to test on."""
    for name, files in (dict(options.corpora) or default_files(options.work)).items():
        texts = dethost.FileSource(files, columns=[options.column])
        documents = texts.prepare(os.path.join(options.work, "tokens", name), tokenize)
        is_test = np.arange(len(documents)) % 50 == 49
        yield name, *(documents.select(np.flatnonzero(x)) for x in (~is_test, is_test))


def main(options: argparse.Namespace, watch: Callable[..., None] = lambda *_: None) -> dict:
    """Trains and evaluates, and returns the weights. `watch` gets each step and its batch."""
    train, test = {}, {}
    for name, *parts in documents_of(options):
        train[name], test[name] = (x.pack(options.length, overflow="split") for x in parts)
        print(f"{name}: {len(train[name]):,} rows, {train[name].efficiency:.2%} full.")
    # The first corpus counts three times at first, and later all count alike.
    equal = dict.fromkeys(train, 1)
    weights = {0: {**equal, next(iter(train)): 3}, options.change_at: equal}
    mixture = dethost.Mixture(train, weights)
    loader = dethost.Loader(mixture, global_batch_size=options.batch_size, seed=0)

    mesh = Mesh(jax.devices(), ["data"])
    rows = NamedSharding(mesh, PartitionSpec("data"))
    everywhere = NamedSharding(mesh, PartitionSpec())
    model, optimizer = Transformer(options.length), optax.adam(optax.linear_schedule(0, 5e-3, 10))

    def initial_state() -> dict:
        blank = {name: jnp.zeros(x.shape, x.dtype) for name, x in loader.element_spec.items()}
        weights = model.init(jax.random.key(0), blank)
        return {"weights": weights, "optimizer": optimizer.init(weights)}

    @functools.partial(jax.jit, out_shardings=everywhere)
    def train_step(state: dict, batch: Batch) -> tuple[dict, jax.Array]:
        def loss_of(weights: dict) -> jax.Array:
            loss, count = summed_loss(model, weights, batch)
            return loss / jnp.maximum(count, 1)

        loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
        updates, moments = optimizer.update(gradients, state["optimizer"])
        weights = optax.apply_updates(state["weights"], updates)
        return {"weights": weights, "optimizer": moments}, loss

    state = jax.jit(initial_state, out_shardings=everywhere)()
    folder = os.path.abspath(os.path.join(options.work, "checkpoints"))
    saving = ocp.CheckpointManagerOptions(save_interval_steps=options.save_every, max_to_keep=2)
    with (
        ocp.CheckpointManager(folder, options=saving) as manager,
        loader.iterate(sharding=rows) as batches,
    ):
        if (latest := manager.latest_step()) is not None:
            wanted = {"state": ocp.args.StandardRestore(state), "data": IteratorRestore(batches)}
            state = manager.restore(latest, args=ocp.args.Composite(**wanted))["state"]
            print(f"Resuming at step {batches.step}.")
        bar = tqdm.trange(batches.step, options.steps, disable=jax.process_index() > 0)
        for step in bar:
            watch(step, batch := next(batches))
            state, loss = train_step(state, batch)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            items = {"state": ocp.args.StandardSave(state), "data": IteratorSave(batches)}
            is_last = batches.step == options.steps
            manager.save(batches.step, args=ocp.args.Composite(**items), force=is_last)
        print(f"Rows drawn: {loader.plan.drawn(batches.step)}.")

    for name, source in test.items():
        once = dethost.Loader(
            source, global_batch_size=options.batch_size, shuffle=False, num_epochs=1
        )
        loss, count = evaluate(model, state["weights"], once.iterate(sharding=rows))
        print(f"{name}: a loss of {loss:.4f} on {count} test tokens.")
    return state["weights"]


def named_files(word: str) -> tuple[str, str]:
    name, _, files = word.partition("=")
    if not name.isidentifier() or not files:
        raise argparse.ArgumentTypeError(f"{word!r} is no NAME=FILES, such as web='web/*.parquet'")
    return name, files


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("corpora", metavar="NAME=FILES", nargs="*", type=named_files, help="Parquet or JSON Lines")
    add("--work", required=True, help="a folder for tokens and checkpoints, that all hosts share")
    add("--column", default="text", help="the column with the text")
    add("--length", type=int, default=256, help="the tokens in a row")
    add("--batch-size", type=int, default=16)
    add("--steps", type=int, default=300)
    add("--change-at", type=int, default=150, help="the step at which the weights change")
    add("--save-every", type=int, default=100, help="the steps between checkpoints")
    add("--distributed", action="store_true", help="join a JAX cluster")
    options = parser.parse_args(words)
    if not options.corpora and not WORDNET.exists():
        parser.error("name your own files, or run: apt-get install wordnet-base")
    return options


if __name__ == "__main__":
    options = parse()
    if options.distributed:
        jax.distributed.initialize()
    main(options)
