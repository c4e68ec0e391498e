"""Fits a line with `jax.pmap` on host shares, then evaluates it on every example exactly once."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import dethost
from dethost.testing import write_dataset


@functools.partial(jax.pmap, axis_name="devices")
def train_step(line: jax.Array, batch: dict) -> jax.Array:
    gradient = jax.grad(lambda own: jnp.mean((jnp.polyval(own, batch["x"]) - batch["y"]) ** 2))(
        line
    )
    return line - 0.2 * jax.lax.pmean(gradient, "devices")


@functools.partial(jax.pmap, axis_name="devices")
def test_step(line: jax.Array, batch: dict) -> jax.Array:
    errors = (jnp.polyval(line, batch["x"]) - batch["y"]) ** 2 * batch["mask"]
    return jax.lax.psum(jnp.stack([errors.sum(), batch["mask"].sum()]), "devices")


def main(data_dir: str) -> None:
    points = [{"x": x, "y": 3 * x + 1} for x in np.random.default_rng(0).uniform(-1, 1, 1101)]
    splits = {"train": points[:1000], "test": points[1000:]}
    builder = write_dataset(data_dir, splits, features={"x": np.float32, "y": np.float32})
    share = functools.partial(dethost.get_read_instruction_for_host, dataset_info=builder.info)
    batch_dims = [jax.local_device_count(), 8]

    rng = jax.random.fold_in(jax.random.key(0), jax.process_index())
    train = dethost.create_dataset(builder, split=share("train"), batch_dims=batch_dims, rng=rng)
    line = np.zeros((jax.local_device_count(), 2), np.float32)
    for batch in train.take(100).as_numpy_iterator():
        line = train_step(line, batch)

    split = share("test", remainder_options="pad")
    test = dethost.create_dataset(
        builder, split=split, batch_dims=batch_dims, shuffle=False, num_epochs=1
    )
    error, seen = sum(
        np.asarray(test_step(line, b).addressable_data(0)).ravel() for b in test.as_numpy_iterator()
    )
    print(f"Mean squared error: {error / seen:.4f} on {seen:.0f} test examples.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
