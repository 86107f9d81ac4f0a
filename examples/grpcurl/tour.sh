#!/usr/bin/env bash
# A tour of Cairn's API with grpcurl, which learns it by reflection. See ../README.md for how to run it.
set -euo pipefail

# Sends the JSON on stdin to a method. Bytes are base64 in JSON.
call() {
    # shellcheck disable=SC2016 # grpcurl expands it, which keeps the token out of the process list
    grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${CAIRN_TOKEN}' -d @ "${@:2}" \
        "${CAIRN_SERVER#http://}" "cairn.v1.$1"
}

# With an id of our own, sending this twice would still make one run.
id=tour-$RANDOM$RANDOM
submission=$(jq --null-input --arg id "$id" '{submission: {
    run_id: $id,
    agent: "shell",
    prompt: "echo reading; tr a-z A-Z < .cairn/attachments/*/notes.txt > loud.txt; echo written",
    attachments: [{filename: "notes.txt", content: ("hello from a client\n" | @base64)}]
}}')

# Hanging up does not stop the run. The last sequence number is all that it takes to go on.
cursor=$(jq --null-input 'first(inputs.event.sequence // empty | tonumber)' < <(call RunService/StreamRun <<<"$submission"))
echo "reconnecting after event $cursor"
call RunService/WatchRun <<<"{\"name\": \"$id\", \"after_sequence\": $cursor}" |
    jq --unbuffered --join-output '.event.text.delta // empty'

run=$(call RunService/GetRun <<<"{\"name\": \"$id\"}" |
    jq '.run | if .state == "RUN_STATE_COMPLETED" then . else error(.error.message // .state) end')
printf 'loud.txt in turn %s: ' "$(jq --raw-output .checkpoint.turn <<<"$run")"
jq '{checkpoint: .checkpoint.name, path: ("loud.txt" | @base64)}' <<<"$run" |
    call CheckpointService/ReadFile | jq --raw-output .data | base64 --decode

jq '{submission: {session, prompt: "rm loud.txt; sleep 600"}}' <<<"$run" |
    call RunService/CreateRun | jq '{name: .run.name}' |
    call RunService/CancelRun | jq --raw-output '"second run: \(.run.state)"'

refusal=$(call RunService/GetRun -format-error <<<'{"name": "runs/no-such-run"}' 2>&1) ||
    jq --raw-output '"a run that does not exist: \(.details[0].reason)"' <<<"$refusal"
