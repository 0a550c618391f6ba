#!/usr/bin/env bash
# conformance.sh PROGRAM LIBDP_NCCL [TRANSPORT...]: runs the program on NCCL, and then with the shim
# preloaded, on each transport, with one thread and with a thread per GPU, in both of the shim's
# modes. Exits with 77 if it cannot run.
set -euo pipefail
program=$1
library=$2
shift 2
(($#)) || set -- nccl p2p staged
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

fail() {
  echo "Wrong route: $1. The journal's first records:"
  grep -a -m 5 route= "$journal" | tr -s ' '
  exit 1
}

carried() { grep -aq "route=.*$1" "$journal"; }

# The results are right on any route, so only the journal shows what carried the bytes.
check_route() {
  local expected=$1
  if [[ $1 == p2p && $links == some ]]; then
    carried p2p || fail "some GPUs can be peers, but p2p carried nothing"
    return
  elif [[ $1 == p2p && $links == none ]]; then
    echo "No GPUs can be peers, so the host stands in for p2p."
    expected=staged
  elif [[ $1 == p2p ]] && carried staged; then
    fail "all GPUs can be peers, but the host carried bytes"
  fi
  grep -aq "exchange.*route=.*$expected" "$journal" || fail "$expected carried no exchange"
}

"$program" write "$folder/results" one
links=$("$program" links)
for transport in "$@"; do
  for threads in one threads; do
    echo "$transport, $threads:"
    journal=$folder/$transport-$threads
    # Peer links need not join a machine's GPUs.
    DP_TRANSPORTS=${transport/p2p/p2p,staged} DP_JOURNAL=$journal \
      LD_PRELOAD="$library ${LD_PRELOAD:-}" "$program" compare "$folder/results" $threads
    check_route "$transport"
    # Calls on a stream leave no record in the journal.
    DP_NCCL_MODE=stream DP_TRANSPORTS=$transport DP_BUCKET_BYTES=1M \
      LD_PRELOAD="$library ${LD_PRELOAD:-}" "$program" compare "$folder/results" $threads
  done
done
