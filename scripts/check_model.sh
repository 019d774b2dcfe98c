#!/usr/bin/env bash
# Verifies the Spin models of the mega path's protocols, and that each deliberate break is caught.
set -euo pipefail
models=$(realpath "$(dirname "$0")/../tests/model")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

compile() {
  echo "$1"
  spin -a "$models/$1"
  cc -O1 -w -DSAFETY -DNOREDUCE -DMEMLIM=1024 -o pan pan.c
}

# expect VERDICT [OPTION...], where the verdict is `holds` or the property that must be violated.
expect() {
  local options=("${@:2}") report verdict
  report=$(env -i "${options[@]/%/=1}" ./pan -E -n -w21)
  verdict=$(sed -n 's/.*assertion violated \(\w*\).*/\1/p' <<<"$report")
  if [[ $report == *"errors: 0"* && ! $report =~ "not completed"|"too small" ]]; then
    verdict=holds
  fi
  if [[ $verdict != "$1" ]]; then
    printf '%s\nWith options "%s", the verdict is not %s.\n' "$report" "${options[*]}" "$1" >&2
    exit 1
  fi
  [[ $verdict == holds ]] || verdict="violates $verdict"
  printf '%-32s %-22s %8d states\n' "${options[*]:-no options}" "$verdict" \
    "$(awk '/states, stored/ { print $1 }' <<<"$report")"
}

compile short.pml
expect holds
expect holds faults
expect no_hang one_offer_set
expect no_hang ignores_flags
expect fresh_values one_value_set

compile hosts.pml
expect holds
expect holds faults
expect holds restarts
expect sound_output flag_first
expect no_hang early_reuse
expect sound_output stale_flags
expect no_hang faults no_deadline
expect no_false_alarm restarts notice_first

compile held.pml
expect holds
expect holds faults
expect no_false_alarm no_receipts
expect no_false_alarm stale_receipts
expect sound_output no_count
expect sound_output faults no_tags
expect sound_output faults late_tags

compile mega.pml
expect holds
expect holds masks
expect holds faults
expect holds faults masks
expect holds faults masks pulls
expect holds faults strays
expect holds faults masks strays
expect holds faults masks restarts
expect holds masks strays
expect holds restarts

expect fresh_ids no_routing_acquire
expect sound_output no_rows_acquire
expect sound_output no_results_acquire
expect no_hang one_flag_set
expect fresh_ids one_id_set
expect fresh_ids ordered_epochs
expect no_hang faults no_notices
expect sound_output faults masks one_return_buffer
expect sound_output faults masks flags_to_silent
expect sound_output faults masks pulls flags_to_silent
expect sound_output strays no_stamps
expect no_hang masks strays no_notices
echo "The models hold, and every break is caught."
