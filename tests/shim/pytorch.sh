#!/usr/bin/env bash
# pytorch.sh LIBDP_NCCL [DEVICE...]: trains with torch.nn.DataParallel and the shim preloaded.
# Exits with 77 if it cannot run.
set -euo pipefail
library=$1
here=$(dirname "$0")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

command -v python3 >/dev/null || { echo "There is no python3."; exit 77; }
DP_JOURNAL=$folder/journal LD_PRELOAD="$library ${LD_PRELOAD:-}" \
  python3 "$here/../emulator/tools/run_pytorch.py" "$here/../run/clients/data_parallel.py" "${@:2}"
# Training would succeed without the shim too.
grep -aq broadcast "$folder/journal" && grep -aq reduce "$folder/journal" ||
  { echo "PyTorch's calls did not reach dp."; exit 1; }
