#!/usr/bin/env bash
# What the Terraform module renders is a configuration that pushweir accepts.
# shellcheck disable=SC2016 # the single quotes are there to keep $ as text
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
config=$work/pushweir.toml

render() {
  terraform/render "$@" >"$config"
  check "$config"
}

for example in terraform/examples/*/; do render "$example"; done

render terraform/examples/one-topic -var sink_url=https://api.example.com/events -var 'sink_secret={secret="s",version="1"}'
holds "$config" 'headers = { "Authorization" = { "env" = "SINK_AUTH" } }'

render tests/awkward.tfvars
holds "$config" 'audience = "a\"b\\c: ${d} %{e} $(f)\n[injected]\n\u007f é😀"'
holds "$config" 'url = "https://api.example.com/a:b,{c}?d=\"e\"\u0026f=\\"'
holds "$config" '"X-Text" = "\", injected = \"yes"'
holds "$config" 'topic = "projects/other-project/topics/Odd.name~+%20"'
holds "$config" 'service_accounts = ["existing@my-project.iam.gserviceaccount.com"]'
holds "$config" 'url = "gs://my-project-pushweir-quarantine"'
[[ $(grep '^quarantine = ' "$config" | xargs) == 'quarantine = log quarantine = quarantine' ]] ||
  fail "a topic's quarantine is not its own, the bucket, or none, as asked"
grep -qE '^service_accounts = \["pushweir-push-a-key-too-[0-9a-f]{6}@' "$config" || fail "a long account id is not shortened"

bad() { refuses "$1" terraform/render tests/awkward.tfvars -var "$2"; }
bad 'name keys of' 'topics={abc={sinks=["missing"]}}'
bad 'from 10 to 600' 'topics={abc={sinks=["log"],ack_deadline_seconds=5}}'
bad 'cannot replace a key' 'route_settings={quiz={ack_deadline="10s"}}'
bad 'always send a token' 'settings={auth={mode="none"}}'
refuses 'needs `deletion_protection' terraform/render tests/awkward.tfvars -var force_destroy=true -var deletion_protection=true
bad 'exports between requests' 'collector_image=collector'
# 33,000 characters, but 66,000 bytes.
bad 'over Secret Manager' "audience=$(printf 'é%.0s' {1..33000})"
