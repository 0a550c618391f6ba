#!/usr/bin/env bash
# lost_worker.sh PROGRAM TEXT: kills one of the GPT example's four processes in mid-run. The other
# three must finish.
set -euo pipefail

output=$(mktemp)
pids=()
trap 'kill -KILL "${pids[@]}" 2>/dev/null || true; cat "$output"; rm "$output"' EXIT
for rank in 0 1 2 3; do
  RANK=$rank WORLD_SIZE=4 MASTER_PORT=$$ "$1" "$2" --steps 100 --batch 12 --layers 1 \
    >>"$output" 2>&1 &
  pids+=($!)
done
until grep -q 'step *10 of 100 on 4 ranks' "$output"; do
  kill -0 "${pids[0]}"
  sleep 0.02
done
kill -KILL "${pids[2]}"
for rank in 0 1 3; do wait "${pids[rank]}"; done
grep -q 'step *100 of 100 on 3 ranks' "$output"
