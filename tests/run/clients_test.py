"""Runs an unchanged program on NCCL, and under dp run with each fault, on emulated devices.

Usage: clients_test.py BIN CLIENT [RANKS [FAULT...]], where BIN is the build's folder of programs.
Exits with 77 if it cannot run.
"""

import importlib.util
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BIN, CLIENT = Path(sys.argv[1]), sys.argv[2]
RANKS = int(sys.argv[3]) if len(sys.argv) > 3 else 4
CAUSES = {"nccl-init": "nccl-init", "nccl-op": "nccl-error", "nccl-hang": "nccl-timeout"}
FAULTS = sys.argv[4:] or ["none", *CAUSES]
MODULES = {"jax": "jax", "lightning": "lightning", "mpi": "os"}
LAUNCH = ["timeout", "-k", 10, 110, BIN / "dp_launch", "--emulate", "--needs-nccl"]
SETTINGS = {
    # The programs' small tensors then reach NCCL.
    "DP_BUCKET_BYTES": "64K",
    "DP_CALLER_TIMEOUT": "60s",
    "DP_EMULATOR_DEVICES": str(RANKS),
    # XLA's processes otherwise wait for each other's tuning for ever, on plain NCCL too.
    "XLA_FLAGS": "--xla_gpu_shard_autotuning=false",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command():
    pytorch = HERE / "../emulator/tools/run_pytorch.py"
    # A process with one rank needs only CUDA's usual hardware queues, of which a GPU has few.
    plain = ["env", "-u", "CUDA_DEVICE_MAX_CONNECTIONS"]
    mpirun = [*plain, "mpirun", "-n", RANKS]
    if CLIENT == "data_parallel":
        return [sys.executable, pytorch, HERE / "clients/data_parallel.py"]
    if CLIENT == "jax":
        return [*mpirun, sys.executable, HERE / "clients/jax_steps.py", free_port()]
    if CLIENT == "mpi":
        return [*mpirun, BIN / "dp_mpi_steps"]
    torchrun = [*plain, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", RANKS]
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [*torchrun, *meeting, pytorch, HERE / "clients/distributed.py", CLIENT]


def results_of(name, words):
    done = subprocess.run(
        [str(word) for word in LAUNCH + words],
        env=os.environ | SETTINGS,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(f"==== {name}: status {done.returncode}\n{done.stdout}", flush=True)
    if done.returncode != 0:
        sys.exit(77 if done.returncode == 77 else f"{name} failed.")
    return [
        float(x) for line in sorted(re.findall("result: (.*?);", done.stdout)) for x in line.split()
    ]


def protected_results(fault):
    # The fault starts once dp has made its communicator, and NCCL has carried some calls.
    after = 25 * RANKS if CLIENT == "data_parallel" else 12
    faults = "" if fault == "none" else fault
    # A measurement would make NCCL calls of its own, and might then give NCCL nothing to carry.
    settings = [f"DP_EMULATOR_FAULTS={faults}", f"DP_EMULATOR_NCCL_AFTER={after}", "DP_MEASURE=off"]
    program = ["env", *settings, *command()]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        results = results_of(fault, [BIN / "dp", "run", "--report", report, "--", *program])
        communicators = json.loads(report.read_text())["communicators"]
    assert communicators and all(each["protected"] for each in communicators), fault
    causes = {fallback["cause"] for each in communicators for fallback in each["fallbacks"]}
    assert causes == ({CAUSES[fault]} if faults else set()), (fault, causes)
    by_nccl = sum(each["carried_bytes"]["nccl"] for each in communicators)
    assert (by_nccl > 0) == (fault != "nccl-init"), (fault, by_nccl)
    return results


def main():
    if importlib.util.find_spec(MODULES.get(CLIENT, "torch")) is None:
        print("Skipped: the program's framework is not installed.")
        sys.exit(77)
    # One at a time, since processes take turns on a GPU, and each turn may be spent waiting.
    plain = results_of("plain NCCL", command())
    # DataParallel's script prints none, and compares its results itself.
    assert plain or CLIENT == "data_parallel"
    for fault in FAULTS:
        pairs = zip(protected_results(fault), plain, strict=True)
        assert all(math.isclose(a, b, rel_tol=1e-12) for a, b in pairs), fault
    print(f"{CLIENT} on {RANKS} ranks matches plain NCCL with: {', '.join(FAULTS)}")


if __name__ == "__main__":
    main()
