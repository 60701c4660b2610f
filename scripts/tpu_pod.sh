#!/bin/bash
# scripts/tpu_pod.sh TPU_NAME ZONE --config celebahq --workdir gs://... --config.data.path=gs://...
# Installs the project's Python and this checkout's last commit on every host of a Cloud TPU pod,
# and trains there. After a preemption, create the pod again and repeat the command.
set -euo pipefail
usage="usage: scripts/tpu_pod.sh TPU_NAME ZONE [options of fenerf train]"
name=${1:?$usage} zone=${2:?$usage}
shift 2
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git archive --prefix fenerf-source/ --output "$scratch/fenerf_jax.tar.gz" HEAD
gcloud compute tpus tpu-vm scp "$scratch/fenerf_jax.tar.gz" "$name:" --zone "$zone" --worker all

gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all --command "
    rm -rf fenerf-source && tar -xzf fenerf_jax.tar.gz &&
    fenerf-source/scripts/uv.sh venv --clear --python ${PYTHON:-$(cat .python-version)} fenerf-venv &&
    fenerf-source/scripts/uv.sh pip install --python fenerf-venv './fenerf_jax.tar.gz[tpu,gcs]' &&
    fenerf-venv/bin/fenerf train --distributed $(printf '%q ' "$@")"
