#!/usr/bin/env bash
# Checks a model that is spread over the four GPUs of one node. Submit it with sbatch.
# This file has not been run under Slurm.
#SBATCH --nodes=1 --ntasks=1 --gpus=4 --cpus-per-task=16 --time=00:30:00
set -euo pipefail

# One task is enough on one node, where Shoal starts the ranks itself.
export SHOAL_CACHE_DIR=${SCRATCH:-$HOME}/shoal-cache
shoal doctor
shoal check model.onnx --devices cuda:0,cuda:1,cuda:2,cuda:3 --parallel tensor --precision fp16 --junit report.xml
