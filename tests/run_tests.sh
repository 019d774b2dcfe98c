#!/usr/bin/env bash
# Usage: tests/run_tests.sh [unit|multirank|mega|smoke|all] [PYTEST_ARGUMENT...]
#   PYTHON            an interpreter that has moe_ep; default: .venv, set up if need be
#   MOE_EP_CPP_TESTS  a moe_ep_tests binary built earlier; default: build one in build/tests
set -euo pipefail

target=${1:-all}
pytest_arguments=("${@:2}")
if [[ ! $target =~ ^(unit|multirank|mega|smoke|all)$ ]]; then
  echo "The target is '$target'. Choose unit, multirank, mega, smoke or all." >&2
  exit 2
fi
source "$(dirname "$0")/../scripts/common.sh"

# `unit` is whatever these two leave.
multirank_cpp='Rendezvous.*:*Memory.*:RunRanks.*:Gate.*:*GroupErrors.*:*Processes.*'
multirank_python=(tests/python/test_{ranks,processes}.py)
mega_cpp='*Layer.*:*LayerErrors.*:*LayerStreams.*'
mega_python=(tests/python/test_{accuracy,activations,decoders,determinism,layer}.py
  tests/python/test_{properties,routing,streams,tiles}.py)

failed=()
step() { "${@:2}" || failed+=("$1"); }

cpp_tests() {
  if [[ -z ${MOE_EP_CPP_TESTS:-} ]]; then
    configure build/tests
    cmake --build build/tests
    MOE_EP_CPP_TESTS=build/tests/tests/cpp/moe_ep_tests
    [[ $target != all ]] || step example build/tests/examples/four_ranks
  fi
  step C++ "$MOE_EP_CPP_TESTS" --gtest_brief=1 --gtest_filter="$1"
}

python_tests() { step Python "$PYTHON" -m pytest "$@" "${pytest_arguments[@]}"; }

smoke() { step smoke "$PYTHON" -m moe_ep run --ranks "${NPROC_SMOKE:-4}"; }

case $target in
  unit)
    cpp_tests "-$multirank_cpp:$mega_cpp"
    python_tests "${multirank_python[@]/#/--ignore=}" "${mega_python[@]/#/--ignore=}"
    ;;
  multirank)
    cpp_tests "$multirank_cpp"
    python_tests "${multirank_python[@]}"
    ;;
  mega)
    cpp_tests "$mega_cpp"
    python_tests "${mega_python[@]}"
    ;;
  smoke) smoke ;;
  all)
    smoke
    cpp_tests '*'
    python_tests
    ;;
esac

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
