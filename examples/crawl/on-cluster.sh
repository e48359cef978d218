#!/usr/bin/env bash
# Runs the crawl on kubectl's current cluster, where the chart is installed as `tuplegrid`:
#   on-cluster.sh [NAMESPACE] [FOLDER FOR THE INDEX]
set -euo pipefail
here=$(dirname "$0") namespace=${1:-default}
out=${2:-$here/out}
mkdir -p "$out"

kubectl -n "$namespace" apply -f "$here/site.yaml" -f "$here/pipeline.yaml"
kubectl -n "$namespace" wait --for=condition=Ready --timeout=180s pod/crawl-site pipeline/crawl
kubectl -n "$namespace" exec crawl-site -- python -c \
    'from urllib.request import urlopen; print(urlopen("http://crawl-site:8000/urls.jsonl").read().decode(), end="")' \
    >"$out/urls.jsonl"

tuplegrid submit crawl --server "k8s://$namespace" --input "$out/urls.jsonl" --output "$out/index.jsonl"
python "$here/search.py" "$out/index.jsonl" priority queue
