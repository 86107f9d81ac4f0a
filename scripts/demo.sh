#!/usr/bin/env bash
# A tour of Cairn with the real Claude Code and Codex, which checks each thing that it says.
# Usage: demo.sh BINARIES IMAGE [COMMAND...]
# At its end it waits while you look at the console, or else runs COMMAND against its server.
set -euo pipefail
binaries=$(realpath "${1:?usage: demo.sh BINARIES IMAGE [COMMAND...]}")
image=${2:?name the sandbox image}
scripts=$(realpath "$(dirname "$0")")

work=$(mktemp --directory)
started=()
is_watched=''
[[ ! -t 0 ]] || (($# > 2)) || is_watched=yes
bold='' green='' plain=''
[[ ! -t 1 || -n ${NO_COLOR:-} ]] || bold=$'\e[1m' green=$'\e[32m' plain=$'\e[0m'

# own LISTING...: what Docker lists of this demo's, and no others.
own() {
    docker "$@" --quiet --filter "label=cairn.deployment=$(<"$work/data/store/cairn-deployment")"
}

containers() {
    own ps --all
}

clean_up() {
    kill "${started[@]}" 2>/dev/null || true
    wait
    if [[ -e $work/data/store/cairn-deployment ]]; then
        containers | xargs --no-run-if-empty docker rm --force --volumes >/dev/null
        own volume ls | xargs --no-run-if-empty docker volume rm >/dev/null
    fi
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    echo "the demo failed: $1" >&2
    [[ ! -s $work/server.log ]] || tail --lines=20 "$work/server.log" >&2
    exit 1
}

step() {
    [[ ! $is_watched ]] || read -r -p $'\n'"Press Enter for the next step. " || true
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

# Runs a command in the demo's project and against its server, with none of your settings.
in_project() {
    env --ignore-environment --chdir="$work/invoices" PATH="$binaries:$PATH" HOME="$work" TERM="${TERM:-dumb}" PAGER=cat \
        ${NO_COLOR:+NO_COLOR=1} CAIRN_SERVER="$server" CAIRN_TOKEN="$(<"$work/data/token")" "$@" </dev/null
}

cairn() {
    in_project cairn "$@"
}

# Prints a command as you would type it, then runs it.
show() {
    local word line=\$
    for word; do
        [[ $word =~ ^[[:alnum:]@._-]+$ ]] && line+=" $word" || line+=" \"$word\""
    done
    echo "$line"
    "$@"
}

# prints PATTERN COMMAND...: whether the command succeeds, with output that matches.
prints() {
    local output
    output=$("${@:2}") && [[ $output =~ $1 ]]
}

start() {
    mkdir "$work/invoices"
    (cd "$work/invoices" && "$scripts/demo-project.sh")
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
agents.quick = { harness = "codex", image = "$image", timeout = "4s" }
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

# has_requests COUNT
has_requests() {
    (($(cairn requests --json | wc -l) == $1))
}

begin() {
    step "1 of 6: give Claude Code a task in a git checkout"
    show cairn run --here --session rounding "Invoice totals are sometimes a cent off. Find out why, and fix it."
    claim "turn 1 has the fix" prints ROUND_HALF_UP cairn cat rounding@1 invoices/totals.py
    claim "your checkout is untouched" prints '^$' in_project git status --short
}

survive() {
    step "2 of 6: destroy its container, and carry on"
    await "the idle container to be paused" is_paused
    show docker rm --force "$(containers)"
    claim "the container is gone" has_no_container
    show cairn run --continue "Add a regression test for the half cent."
    claim "turn 2 ran in a new sandbox" prints '"generation":2,' cairn show rounding --json
    claim "its test passes, on turn 1's fix" prints 'Ran 2 tests' cairn exec rounding -- sh -c 'python3 -m unittest 2>&1'
}

steer() {
    step "3 of 6: steer a turn, and approve its command"
    show cairn run --continue --agent careful --detach "Mention the fix in the changelog."
    await "the agent to ask" has_requests 1
    show cairn requests --verbose
    show cairn steer rounding "Say so in the README too."
    show cairn answer "$(cairn requests --json | sed 's|.*"name":"requests/\([^"]*\)".*|\1|')" allow
    show cairn watch rounding
    claim "the approved command changed the changelog" prints Unreleased cairn cat rounding CHANGELOG.md
    claim "the steer changed the README" prints 'half a cent' cairn cat rounding README.md
}

fork() {
    step "4 of 6: fork turn 1, and let Codex try another way"
    show cairn fork rounding@1 whole-cents --files-only --agent codex
    show cairn run --session whole-cents "Try keeping prices in whole cents instead."
    claim "the fork has prices in cents" prints 'price: int' cairn cat whole-cents invoices/totals.py
    claim "the original does not" prints 'price: float' cairn cat rounding invoices/totals.py
}

review() {
    step "5 of 6: review the changes, and take them"
    show cairn log rounding
    show cairn changes rounding
    show cairn apply rounding
    claim "your checkout has the new test" test -s "$work/invoices/tests/test_rounding.py"
    claim "every stored byte is intact" cairn check --read-data
}

offer_console() {
    step "6 of 6: the console, with a day's sessions to look at"
    in_project git -c user.name=Demo -c user.email=demo@example.invalid stash --quiet --include-untracked
    in_project "$scripts/demo-sessions.sh" >"$work/sessions.log" 2>&1 || fail "$(tail "$work/sessions.log")"
    await "the agents to ask" has_requests 2
    show cairn sessions
    show cairn console
    if (($#)); then
        in_project "$@"
    elif [[ $is_watched ]]; then
        echo "Open that link. Two agents are waiting for you. To prompt one yourself, try: RUN: ls"
        read -r -p "Press Enter to end the demo. " || true
    fi
}

echo "This demo runs the real Claude Code and Codex in Docker, with a server in a temporary folder."
echo "The model is a scripted stand-in on this machine, so no key is read."
start
begin
survive
steer
fork
review
offer_console "${@:3}"
echo
echo "All of it held. To go on with a real key, see docs/guides/first-session.md."
