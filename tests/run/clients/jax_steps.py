"""Sums an array over processes with JAX, under mpirun. It knows nothing of dp.

Usage: jax_steps.py PORT, a free port on this machine's loopback.
"""

import os
import sys

import jax
import numpy

RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])
RANKS = int(os.environ["OMPI_COMM_WORLD_SIZE"])
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, RANKS, RANK, [0], coordinator_bind_address=address)
step = jax.pmap(lambda x: jax.lax.psum(x % 1000 + RANK, "ranks"), axis_name="ranks")
data = numpy.arange(12000, dtype=numpy.float32)[None] * (RANK + 1)
for _ in range(6):
    data = numpy.asarray(step(data))
sys.stdout.write(f"result: {RANK} {data.sum(dtype=numpy.float64)};\n")
