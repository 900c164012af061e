#!/usr/bin/env bash
# Everything that needs a GPU, offline and within 8 minutes: the build, the GPU tests,
# compute-sanitizer and the benchmark. Logs go to the folder $1 (default: build/gpu).
#
# It needs nvcc, compute-sanitizer, and a Python with torch, scikit-build-core, pybind11, cmake,
# ninja, pytest, pytest-benchmark, pytest-xdist, hypothesis, scipy, h5py, safetensors, filelock,
# matplotlib, jinja2, rich, typer and pydantic.
# ADVMIMO_REHEARSAL=1 tries what can be tried without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
logs=${1:-build/gpu}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$logs"
export PYTHONPATH=$work/site PYTHONUNBUFFERED=1 ADVMIMO_CACHE=$work/cache
for folder in shared/data ../shared/data; do
  [[ -z ${ADVMIMO_REFERENCE_DATA:-} && -d $folder ]] && export ADVMIMO_REFERENCE_DATA=$PWD/$folder
done
# A rehearsal runs the same tests on the CPU kernels.
target=cuda
[[ -n ${ADVMIMO_REHEARSAL:-} ]] && target=baseline

# stage NAME SECONDS COMMAND...: runs it within that time, and leaves a line for the table.
stage() {
  local name=$1 limit=$2 began=$SECONDS verdict=passed status=0
  timeout -k 2 "$limit" "${@:3}" > "$logs/$name.log" 2>&1 || status=$?
  if ((status == 124)); then verdict="TIMED OUT"; elif ((status)); then verdict=FAILED; fi
  ((status)) && tail -n 30 "$logs/$name.log"
  printf '%-10s %-9s %4d s  %s\n' "$name" "$verdict" $((SECONDS - began)) \
    "$(tail -n 1 "$logs/$name.log" | tr -d = | cut -c 1-70)" | tee -a "$work/table"
  return $status
}

sanitized() {
  local tool=(compute-sanitizer --tool "$1" --error-exitcode 9 --kernel-name kns=advmimo)
  [[ -n ${ADVMIMO_REHEARSAL:-} ]] && tool=()
  # With torch's allocator off, each tensor is its own allocation, whose ends memcheck can guard.
  stage "$1" 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${tool[@]}" "${pytest[@]}" \
    tests/backends/test_cuda_plan.py tests/backends/test_kernel_parity.py \
    -k "every_tiling or (every_width and $target-loop)"
}

pytest=(python -m pytest -q -p no:cacheprovider)
if [[ -z ${ADVMIMO_REHEARSAL:-} ]]; then
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || exit 1
  export CUDAARCHS=native
fi
stage build 110 python -m pip install --no-index --no-deps --no-build-isolation \
  --target "$work/site" -Ccmake.define.ADVMIMO_CUDA=ON . || exit 1
python -m advmimo_cli info | tee "$logs/info.log"
# Otherwise every GPU test would be skipped, and pass.
[[ -n ${ADVMIMO_REHEARSAL:-} ]] || grep -q "cuda  yes" "$logs/info.log" || exit 1

# The checks share the GPU; the benchmark then has it alone.
sanitized memcheck &
sanitized racecheck &
stage tests 140 env OMP_NUM_THREADS=1 "${pytest[@]}" -n logical --maxprocesses 8 tests \
  -k "$target and not (step and (large-tiles or less-memory))"
wait
stage benchmark 200 "${pytest[@]}" bench/test_gpu.py --benchmark-columns=median,iqr

printf '\n%s\n' "${ADVMIMO_REHEARSAL:+REHEARSAL ON THE CPU: none of this is a GPU result.}"
grep -E '^(model[12]|beam), ' "$logs/benchmark.log"
cat "$work/table"
[[ -n ${ADVMIMO_REFERENCE_DATA:-} ]] || echo "rates      SKIPPED   ADVMIMO_REFERENCE_DATA is not set"
! grep -qE 'FAILED|TIMED OUT' "$work/table"
