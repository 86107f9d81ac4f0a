#!/usr/bin/env bash
# Shows that a session outlives its container, with the real Claude Code and Codex, and checks each thing that it says.
# Usage: demo.sh BINARIES [IMAGE]
set -euo pipefail
binaries=$(realpath "${1:?usage: demo.sh BINARIES [IMAGE]}")
image=${2:-cairn-sandbox:latest}

work=$(mktemp --directory)
started=()
bold='' green='' plain=''
[[ ! -t 1 || -n ${NO_COLOR:-} ]] || bold=$'\e[1m' green=$'\e[32m' plain=$'\e[0m'

# This demo's containers, and no others.
containers() {
    docker ps --all --quiet --filter "label=cairn.deployment=$(<"$work/data/store/cairn-deployment")"
}

clean_up() {
    kill "${started[@]}" 2>/dev/null || true
    wait
    [[ ! -e $work/data/store/cairn-deployment ]] || containers | xargs --no-run-if-empty docker rm --force --volumes >/dev/null
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    echo "the demo failed: $1" >&2
    [[ ! -s $work/server.log ]] || tail --lines=20 "$work/server.log" >&2
    exit 1
}

step() {
    printf '\n%s\n' "$bold$1$plain"
}

# claim TEXT COMMAND...: says TEXT only if the command succeeds.
claim() {
    "${@:2}" || fail "it is not true that $1"
    echo "${green}checked:$plain $1"
}

# await WHAT COMMAND...: gives the command a minute to succeed.
await() {
    local deadline=$((SECONDS + 60))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "gave up waiting for $1"
        sleep 0.1
    done
}

# The real CLI, with none of your settings.
cairn() {
    env --ignore-environment PATH="$PATH" TERM="${TERM:-dumb}" ${NO_COLOR:+NO_COLOR=1} HOME="$work" \
        CAIRN_SERVER="$server" CAIRN_TOKEN="$(<"$work/data/token")" "$binaries/cairn" "$@"
}

# Prints a command as you would type it, then runs it.
show() {
    local word line=\$
    for word; do
        [[ $word =~ ^[[:alnum:]@._-]+$ ]] && line+=" $word" || line+=" '$word'"
    done
    echo "$line"
    "$@"
}

# run_has RUN PATTERN: whether the run's JSON matches.
run_has() {
    [[ $(cairn show "$1" --json) =~ $2 ]]
}

run_lacks() {
    local run
    run=$(cairn show "$1" --json) && [[ $run != *"$2"* ]]
}

start() {
    "$binaries/cairn-scripted-model" >"$work/model.url" &
    started+=($!)
    await "the scripted model" test -s "$work/model.url"
    cat >"$work/cairn.toml" <<TOML
listen = "127.0.0.1:0"
data_dir = "data"
models.anthropic.base_url = "$(<"$work/model.url")"
models.openai.base_url = "$(<"$work/model.url")/v1"
agents.claude.image = "$image"
agents.codex.image = "$image"
agents.quick = { harness = "claude", image = "$image", timeout = "4s" }
agents.careful = { harness = "claude", image = "$image", ask = ["Bash"] }
TOML
    env --ignore-environment HOME="$work" ${DOCKER_HOST:+"DOCKER_HOST=$DOCKER_HOST"} \
        ANTHROPIC_API_KEY=not-a-real-key OPENAI_API_KEY=not-a-real-key \
        "$binaries/cairn" serve --config "$work/cairn.toml" >"$work/server.out" 2>"$work/server.log" &
    started+=($!)
    await "the server" grep --quiet --no-messages '^listening on ' "$work/server.out"
    server=http://$(sed -n 's/^listening on //p' "$work/server.out")
}

is_paused() {
    [[ $(docker inspect --format '{{.State.Paused}}' "$(containers)") == true ]]
}

has_no_container() {
    [[ -z $(containers) ]]
}

has_draft() {
    docker exec "$(containers)" test -e /workspace/draft.txt 2>/dev/null
}

tour() {
    local agent=$1 title=$2
    local session=$agent-demo codeword=heron-$RANDOM

    step "$title, 1 of 3: a streamed turn that writes a file"
    show cairn run --agent "$agent" --session "$session" --id "$agent-1" "The codeword is $codeword.
RUN: echo \$RANDOM-\$RANDOM | tee ticket.txt
SAY: I wrote a random ticket to ticket.txt.
SLOW: 0.2"
    local ticket
    ticket=$(cairn cat "$session@1" ticket.txt)
    claim "the checkpoint of turn 1 holds the ticket $ticket" test -n "$ticket"

    step "$title, 2 of 3: destroy the container, and carry on"
    await "the idle container to be paused" is_paused
    show docker rm --force "$(containers)"
    claim "the container is gone" has_no_container
    show cairn run --session "$session" --id "$agent-2" "RUN: cat ticket.txt
RECALL"
    claim "turn 2 ran in a new sandbox, generation 2" run_has "$agent-2" '"generation":2,'
    claim "it read the same ticket" run_has "$agent-2" "OUTPUT: .*$ticket.*RECALLED"
    claim "$title sent the model turn 1, codeword and all" run_has "$agent-2" "RECALLED: .*$codeword"

    step "$title, 3 of 3: a cancelled turn leaves no trace"
    show cairn run --session "$session" --id "$agent-3" --detach "RUN: rm ticket.txt; touch draft.txt; sleep 600"
    await "the turn to make its edits" has_draft
    echo "The agent has removed ticket.txt and made draft.txt."
    show cairn cancel "$agent-3"
    show cairn run --session "$session" --id "$agent-4" "RUN: ls
RECALL"
    claim "ticket.txt is back" run_has "$agent-4" "OUTPUT: .*ticket.txt.*RECALLED"
    claim "draft.txt is in neither the workspace nor the conversation" run_lacks "$agent-4" draft.txt
    show cairn log "$session"
    cairn stop "$session" 2>/dev/null
    await "the sandbox to be removed" has_no_container
}

has_two_requests() {
    (($(cairn requests --json | wc -l) == 2))
}

offer_console() {
    step "The console, with a day's sessions to look at"
    local script
    script=$(realpath "$(dirname "$0")/demo-sessions.sh")
    mkdir "$work/invoices"
    (cd "$work/invoices" && env --ignore-environment PATH="$binaries:$PATH" HOME="$work" CAIRN_SERVER="$server" \
        CAIRN_TOKEN="$(<"$work/data/token")" "$script") >"$work/sessions.log" 2>&1 || fail "$(tail "$work/sessions.log")"
    await "the agents to ask" has_two_requests
    show cairn sessions
    show cairn console
    if [[ -t 0 ]]; then
        echo "Open that link. Two agents are waiting for you. To prompt one yourself, try: RUN: ls"
        read -r -p "Press Enter to end the demo. " || true
    fi
}

echo "This demo runs the real Claude Code and Codex in Docker, with SQLite and a local store in a temporary folder."
echo "The model is a scripted local stand-in, which obeys a prompt's RUN, SAY, SLOW and RECALL lines. No key is read."
start
tour claude "Claude Code"
tour codex Codex
step "Every byte that was stored"
show cairn check --read-data
offer_console
echo
echo "All of it held. With a real key: cairn serve, then cairn run --agent claude \"...\""
