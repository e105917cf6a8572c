#!/usr/bin/env bash
# Runs provider/test_*.py: the module with the real Google provider, against a
# mock. The provider defaults to googleapis.com, so all of it runs in a network
# namespace that has only loopback.
#
#   PROVIDER_MIRROR=DIRECTORY provider.sh [PART_OF_A_TEST_NAME ...]
set -euo pipefail
: "${PROVIDER_MIRROR:?set it to a filesystem mirror with registry.terraform.io/hashicorp/google}"
cd "$(dirname -- "${BASH_SOURCE[0]}")/provider"

isolate=(unshare --net)
if ((EUID != 0)); then
  isolate+=(--map-root-user)
  # Ubuntu restricts unprivileged user namespaces.
  "${isolate[@]}" ip link set lo up 2>/dev/null ||
    isolate=(sudo env "PATH=$PATH" "PROVIDER_MIRROR=$PROVIDER_MIRROR" unshare --net)
fi
exec "${isolate[@]}" sh -c 'ip link set lo up && exec python3 -B run_tests.py "$@"' sh "$@"
