#!/usr/bin/env bash
# Shows that a binary serves from an empty folder, with no environment and no network: tools/release/try.sh BINARY
#
# It needs Linux, curl, iproute2, and the right to make a network namespace.
set -euo pipefail
binary=$(realpath "$1")
if [[ -z ${LUCID_TRY_ISOLATED:-} ]]; then
  ((EUID == 0)) || as_root=--map-root-user
  LUCID_TRY_ISOLATED=1 exec unshare --net ${as_root:-} "$0" "$binary"
fi
PATH=$PATH:/usr/sbin ip link set lo up

empty=$(mktemp -d)
cd "$empty"
env -i "$binary" serve &
server=$!
trap 'kill "$server" 2>/dev/null || true; rm -rf "$empty"' EXIT

fetch() { curl --silent --fail --noproxy '*' --max-time 120 "127.0.0.1:8000$1" "${@:2}"; }
expect() {
  [[ $(fetch "${@:2}") == *"$1"* ]] || { echo "$2 did not give: $1" >&2 && return 1; }
}
until fetch /health >/dev/null; do
  kill -0 "$server"
  ((SECONDS < 300))
  sleep 0.2
done
expect '127 + 485 = 612.' /v1/chat/completions -d '{"messages": [{"role": "user", "content": "What is 127 + 485?"}], "temperature": 0}'
expect '<title>lucid</title>' /
expect 'vllm:generation_tokens_total' /metrics
kill "$server"
wait "$server"
[[ -z $(ls -A) ]]
echo "$binary serves"
