"""One of test_hosts.py's two processes. It prints, for each way to use the transform, the noise that it holds."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dptta_jax import clip_and_noise

PARAMS = np.zeros(4, np.float32)
GRADS = np.zeros((4, 4), np.float32)


def placed(array, mesh, *spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), array.__getitem__)


def together():
    tx, named = clip_and_noise(1.0, 1.0), clip_and_noise(1.0, 1.0, axis_name="d")
    mesh, explicit = (Mesh(jax.devices(), "d", axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit))
    grads, update = placed(GRADS, mesh, "d"), jax.jit(tx.update)
    whole = NamedSharding(mesh, P())
    yield "plain jit", update(grads, tx.init(PARAMS))[0]
    yield "jitted init", update(grads, jax.jit(tx.init)(PARAMS))[0]
    given = clip_and_noise(1.0, 1.0, key=1 + jax.process_index())
    yield "a key for each host", jax.jit(given.update)(grads, given.init(PARAMS))[0]
    correlated = clip_and_noise(1.0, 1.0, noise="correlated")
    yield "state", jax.jit(correlated.update)(grads, correlated.init(PARAMS))[1].buffers[0]
    yield "mesh in jit's arguments", jax.jit(tx.update, in_shardings=whole)(GRADS, tx.init(PARAMS))[0]
    yield "no jit", tx.update(grads, tx.init(PARAMS))[0]
    state = jax.jit(tx.init)(placed(PARAMS, explicit, "d"))
    yield "explicit sharding", update(placed(GRADS, explicit, "d"), state)[0]
    sharded = jax.shard_map(named.update, mesh=mesh, in_specs=(P("d"), P()), out_specs=P(), check_vma=False)
    yield "shard_map", jax.jit(sharded)(grads, jax.jit(named.init)(PARAMS))[0]
    replicated = jax.shard_map(tx.update, mesh=mesh, in_specs=P(), out_specs=P())
    two_axes = Mesh(np.reshape(jax.devices(), (2, 1)), ("model", "d"))
    partly = jax.shard_map(named.update, mesh=two_axes, in_specs=(P("d"), P()), out_specs=P(), axis_names={"d"})
    yield "partly shard_map", jax.jit(partly)(placed(GRADS, two_axes, "d"), tx.init(PARAMS))[0]
    yield "shard_map on replicas", jax.jit(replicated)(placed(GRADS, mesh), tx.init(PARAMS))[0]


def apart():
    """The hosts take different counts of steps, so any wait for the other would hang."""
    tx = clip_and_noise(1.0, 1.0)
    for _ in range(1 + jax.process_index()):
        mean = jax.jit(tx.update)(jnp.asarray(GRADS), tx.init(PARAMS))[0]
    yield "apart", mean


if __name__ == "__main__":
    address, own = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, own, cluster_detection_method="deactivate", coordinator_bind_address=address)
    held = {
        name: np.asarray(array.addressable_data(0)).tolist() for part in (apart, together) for name, array in part()
    }
    print(json.dumps(held))
