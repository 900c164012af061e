#!/usr/bin/env bash
# Everything that needs a GPU, offline and within 8 minutes on 16 cores: the build, the GPU tests,
# compute-sanitizer and the benchmarks.
#
#   bench/gpu.sh [LOGS]          runs it; logs go to that folder (default: build/gpu)
#   bench/gpu.sh --fetch [3.12]  beforehand and online: puts typer, pydantic and what they need in
#                                build/wheels, for that Python on x86-64 Linux
#
# Take build/wheels (5 MB) along with the tree. The run installs each wheel there, for itself alone.
# The machine must have nvcc, compute-sanitizer, and a Python with pip, torch, scikit-build-core,
# pybind11, cmake, ninja, pytest, pytest-benchmark, pytest-xdist, hypothesis, scipy, h5py,
# safetensors, filelock, matplotlib and jinja2. It needs no Opacus, and so runs no private training.
#
# ADVMIMO_REHEARSAL=1 tries what can be tried without a GPU, with no limit on its time.
set -uo pipefail
cd "$(dirname "$0")/.."
wheels=build/wheels

if [[ ${1:-} == --fetch ]]; then
  rm -rf $wheels  # Two versions of a package would stop the install.
  exec python -m pip download --quiet --dest $wheels --only-binary=:all: \
    --python-version "${2:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    "typer>=0.30" "pydantic>=2.7"
fi

logs=${1:-build/gpu}
rehearsal=${ADVMIMO_REHEARSAL:-}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$logs"
export PYTHONPATH=$work/site:$work/carried PYTHONUNBUFFERED=1 ADVMIMO_CACHE=$work/cache
for folder in shared/data ../shared/data; do
  [[ -z ${ADVMIMO_REFERENCE_DATA:-} && -d $folder ]] && export ADVMIMO_REFERENCE_DATA=$PWD/$folder
done
# A rehearsal runs the same tests on the CPU kernels.
target=cuda
[[ -n $rehearsal ]] && target=baseline

# stage NAME END COMMAND...: runs it until END seconds into the script, so that time which one stage
# saves goes to the next, and leaves a line for the table. Interrupted, pytest prints what it has.
stage() {
  local name=$1 left=$(($2 > SECONDS ? $2 - SECONDS : 1)) began=$SECONDS verdict=passed status=0
  [[ -n $rehearsal ]] && left=0
  timeout --signal INT --kill-after 4 "$left" "${@:3}" > "$logs/$name.log" 2>&1 || status=$?
  ((status)) && verdict=FAILED && tail -n 30 "$logs/$name.log"
  ((status && left && SECONDS >= $2)) && verdict="TIMED OUT"
  printf '%-10s %-9s %4d s  %s\n' "$name" "$verdict" $((SECONDS - began)) \
    "$(tail -n 1 "$logs/$name.log" | tr -d = | cut -c 1-70)" | tee -a "$work/table"
  return $status
}

sanitized() {
  local tool=(compute-sanitizer --tool "$1" --error-exitcode 9 --kernel-name kns=advmimo)
  [[ -n $rehearsal ]] && tool=()
  # With torch's allocator off, each tensor is its own allocation, whose ends memcheck can guard.
  # The tests of every tiling have each objective and both norms.
  stage "$1" 250 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${tool[@]}" "${pytest[@]}" \
    tests/backends/test_cuda_plan.py tests/backends/test_kernel_parity.py \
    -k "every_tiling or (every_width and $target-loop)"
}

pytest=(python -m pytest -q -p no:cacheprovider)
install=(python -m pip install --no-index --no-deps --no-compile --no-cache-dir)
if [[ -z $rehearsal ]]; then
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || exit 1
  export CUDAARCHS=native
fi
if [[ -d $wheels ]]; then
  stage wheels 20 "${install[@]}" --target "$work/carried" $wheels/*.whl || exit 1
fi
if ! python -c "import pydantic, typer"; then
  echo "Run bench/gpu.sh --fetch where PyPI answers, and bring $wheels along." >&2
  exit 1
fi
stage build 140 "${install[@]}" --no-build-isolation --target "$work/site" \
  -Ccmake.define.ADVMIMO_CUDA=ON . || exit 1
stage info 160 python -m advmimo_cli info || exit 1
cat "$logs/info.log"
# Otherwise every GPU test would be skipped, and pass.
[[ -n $rehearsal ]] || grep -q "cuda  yes" "$logs/info.log" || exit 1

# The checks share the GPU; the benchmarks then have it alone. The project's own checks need none.
sanitized memcheck &
sanitized racecheck &
stage tests 250 env OMP_NUM_THREADS=1 "${pytest[@]}" -n logical --maxprocesses 8 \
  tests --ignore tests/project -k "$target and not (step and (large-tiles or less-memory))"
wait
stage benchmark 405 "${pytest[@]}" bench/test_gpu.py --benchmark-columns=median,iqr
stage workloads 472 "${pytest[@]}" bench/test_gpu_workloads.py

printf '\n%s\n' "${rehearsal:+REHEARSAL ON THE CPU: none of this is a GPU result.}"
grep -hE 'aim: |: the same for' "$logs/benchmark.log" "$logs/workloads.log"
cat "$work/table"
[[ -n ${ADVMIMO_REFERENCE_DATA:-} ]] || echo "rates      SKIPPED   ADVMIMO_REFERENCE_DATA is not set"
! grep -qE 'FAILED|TIMED OUT' "$work/table"
