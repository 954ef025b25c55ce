#!/bin/sh
# Compiles the kernels to ../ptx. It needs nvcc 12.4 on PATH: a driver refuses PTX newer than itself, and 12.4's
# runs on drivers from 550 on.
set -eu
cd "$(dirname "$0")"
nvcc --version | grep -q 'release 12\.4,' || { echo "the kernels are compiled with nvcc 12.4, and another is on PATH" >&2; exit 1; }
# conda-forge keeps the CUDA headers here.
headers="$(dirname "$(command -v nvcc)")/../targets/x86_64-linux/include"
mkdir -p ../ptx
# -fmad=false: one expression must round alike in every kernel that has it, so fused multiply-adds are written out.
for source in ${*:-*.cu}; do
  targets="80 90"
  case $source in wide*.cu | attention.cu) targets="$targets 90a" ;; esac # these use wgmma
  for target in $targets; do
    echo "-arch=compute_$target -o ../ptx/${source%.cu}.sm_$target.ptx $source"
  done
done | xargs -L 1 -P "$(nproc)" nvcc -std=c++17 -ptx -fmad=false -Werror all-warnings -I"$headers"
# A quarter of what nvcc writes is white space and comments that repeat. Its names for local functions hold a hash of the
# checkout's path.
sed -E -i '/^\s*(\/\/ (begin|end) inline asm)?$/d; s/^\s+//; s/\s+/ /g; s/, /,/g; s/_INTERNAL_[0-9a-f]{8}_/_INTERNAL_00000000_/g' ../ptx/*.ptx
