# Runs in separate namespaces: the only network is loopback, and all processes exit with this shell.
set -euo pipefail
export RAY_USAGE_STATS_ENABLED=0 RAY_ADDRESS=127.0.0.1:6379
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
mount -t tmpfs none "$SCRATCH"

# The nodes see an empty directory instead of the project.
start_node() {
  unshare --mount --uts sh -c 'hostname "$0" && mount -t tmpfs none "$PWD" && cd / && exec "$@"' "$NODE" \
    ray start --node-ip-address=127.0.0.1 --num-cpus=2 --num-gpus=0 \
    --object-store-memory=100000000 --disable-usage-stats --include-log-monitor=false "$@" >>nodes.log 2>&1
}
NODE=node-2 start_node --head --port=6379 --include-dashboard=false --temp-dir="$SCRATCH/ray"
NODE=node-1 start_node --address="$RAY_ADDRESS"

run_invalid_matrix() {
  mkdir "$1" && echo "base: {device: cpu, $2}" >"$1/m.yaml"
  nexus-bench run "$1/m.yaml" --executor ray --out "$1/out" >"$1.log" 2>&1 || echo "exit $?" >>"$1.log"
}
run_invalid_matrix small 'data: synthetic, parallelism: {name: ddp, ranks: 3}'
run_invalid_matrix absent "data: $PWD/text/corpus.txt, seq_len: 8"
nexus-bench run m.yaml --executor ray --out ray >ray.log 2>&1 &

# The first run to reach its seventh step writes its Ray worker's PID here, and sleeps.
until [ -s "$SCRATCH/worker_pid" ]; do kill -0 $!; sleep 0.1; done
kill -9 "$(cat "$SCRATCH/worker_pid")"
wait $!
nexus-bench run m.yaml --executor ray --out ray >resumed.log 2>&1

# Timed runs use node-1, which is lost during the third of them.
nexus-bench run timed.yaml --executor ray --out timed >timed.log 2>&1 &
until [ -s "$SCRATCH/raylet_pid" ]; do kill -0 $!; sleep 0.1; done
kill -9 "$(cat "$SCRATCH/raylet_pid")"
wait $!
cp "$SCRATCH/hosts" hosts.log
