#!/bin/sh
# Runs a compiler command, and fails if ptxas serialised the wgmma products or spilled registers.
# Either silently costs most of a tuned kernel's speed, and ptxas has no flag that rejects the first.
messages=$("$@" 2>&1)
status=$?
[ -z "$messages" ] || printf '%s\n' "$messages" >&2
if printf '%s' "$messages" | grep -Eq 'C75[0-9]{2}.*serialized|Registers are spilled'; then
  echo "error: a tuned kernel was serialised or spills registers" >&2
  exit 1
fi
exit $status
