#!/bin/bash
# Runs in a visit. It makes the commit that holds a checkpoint, and then pushes that or merges the branch into it.
#
# The agent wrote everything in /workspace and in its home, so none of it may run here or steer git. The commit is made
# in a new repository, which borrows only the workspace's objects and a few plain files.
#
# The coordinator sets these variables. A commit's id is empty if there is no such commit.
#   mode        push or merge
#   url, branch where the work goes
#   tip         the commit that the branch is at, or for a merge the one to merge
#   start       the commit that the session began with
#   extends     the published commit that this checkpoint carries on from
#   foreign     the newest commit that somebody else put on the branch
#   published   every commit that the session has put on the branch, newest first, each as COMMIT:FOREIGN
#   message     the new commit's message
#   excluded    the patterns of paths that checkpoints leave out, one on each line
set -euo pipefail
shopt -s inherit_errexit
declare mode url branch tip start extends foreign published message excluded
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C
export HOME=/tmp/publish XDG_CONFIG_HOME=/tmp/publish GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1
theirs=/workspace/.git

fail() {
    echo "$1" >&2
    exit 1
}

read_theirs() {
    GIT_ALLOW_PROTOCOL='' GIT_NO_LAZY_FETCH=1 git --git-dir="$theirs" "$@"
}

is_in() {
    git merge-base --is-ancestor "$1" "$2" 2>/dev/null
}

# Whether the workspace's own history has the commit, if there is one. A commit of Cairn's may have more than the files
# do, as after a rewind, and building on that would quietly undo the difference.
workspace_has() {
    local head
    for head in "${heads[@]}"; do
        ! is_in "$1" "$head" || return 0
    done
    [[ -z $1 ]]
}

make_repository() {
    git init --quiet --bare --template= --object-format="$(read_theirs rev-parse --show-object-format)" "$HOME/git"
    export GIT_DIR=$HOME/git GIT_WORK_TREE=/workspace
    mkdir "$GIT_DIR/info"
    echo "$theirs/objects" >"$GIT_DIR/objects/info/alternates"
    [[ $mode == push ]] || export GIT_OBJECT_DIRECTORY=$theirs/objects
    local file setting
    for file in "$theirs"/{shallow,info/exclude,info/attributes,sharedindex.*}; do
        [[ ! -f $file ]] || cp "$file" "$GIT_DIR/${file#"$theirs/"}"
    done
    git config core.bare false
    # The first three are caches that could be forged.
    for setting in core.commitGraph core.multiPackIndex pack.useBitmaps core.safecrlf maintenance.auto; do
        git config "$setting" false
    done
    git config core.autocrlf "$(read_theirs config --get core.autocrlf || echo false)"
    git config remote.origin.url "$url"
    git config lfs.url "$(git ls-remote --get-url origin)/info/lfs"
    git config lfs.storage "$theirs/lfs"
    git config lfs.locksverify false
    git config lfs.allowincompletepush true
}

# A sparse checkout and the agent's `exclude` leave tracked files out, which must not count as deleting them.
keep_absent_files() {
    local -A absent=()
    local entry path
    echo "$excluded" >"$HOME/excluded"
    while IFS= read -r -d '' entry; do
        absent[${entry:2}]=1
    done < <(
        GIT_INDEX_FILE=$HOME/index git ls-files -z -t | grep -z '^S ' || true
        GIT_INDEX_FILE=$HOME/index git ls-files -z -t --cached --ignored --exclude-from="$HOME/excluded"
    )
    ((${#absent[@]})) && [[ $start ]] || return 0
    git ls-tree -r -z "$start" | while IFS= read -r -d '' entry; do
        path=${entry#*$'\t'}
        [[ -z ${absent[$path]:-} || -e $path || -L $path ]] || printf '%s\0' "$entry"
    done | git update-index -z --index-info
}

# A conflict counts as resolved once its file has been edited and has no markers, even without `git add`.
refuse_unmerged() {
    local entry blob stage path
    while IFS= read -r -d '' entry; do
        read -r _ blob stage <<<"${entry%%$'\t'*}"
        path=${entry#*$'\t'}
        [[ -f $path && $stage != 1 ]] || continue
        if grep -qs '^<<<<<<< ' -- "$path" || [[ $(git hash-object -- "$path") == "$blob" ]]; then
            fail "$path still has a conflict; have the agent resolve it, and run git add"
        fi
    done < <(git ls-files -z --unmerged)
}

# Those of `cairn send` are not in the index.
refuse_markers() {
    local marked
    marked=$(git diff-tree -r --name-only --diff-filter=d -G'^<<<<<<< cairn/(session|yours)' "$first_tree" "$tree")
    [[ -z $marked ]] || fail "${marked%%$'\n'*} still has a conflict; have the agent resolve it"
}

# Does what `git add --all` would. That itself would run git in each submodule, with the submodule's configuration.
# The workspace's index only says which paths are tracked: every file is read again.
write_tree() {
    [[ ! -f $theirs/index ]] || cp "$theirs/index" "$HOME/index"
    GIT_INDEX_FILE=$HOME/index git ls-files -z --stage | git update-index -z --index-info
    refuse_unmerged
    git diff-files -z --name-only --diff-filter=D --ignore-submodules=dirty >"$HOME/deleted"
    git update-index -z --force-remove --stdin <"$HOME/deleted"
    git ls-files -z --cached --others --exclude-standard >"$HOME/present"
    git update-index -z --add --remove --replace --stdin <"$HOME/present" 2> >(grep -v '^Ignoring path' >&2)
    keep_absent_files
    git write-tree
}

# A filter such as git-crypt exists only on the person's machine. Without it, a file would be pushed as plain text.
refuse_unfiltered() {
    local filters path filter
    filters=$(read_theirs config --get-all cairn.missingFilter) || return 0
    while IFS= read -r -d '' path && read -r -d '' && IFS= read -r -d '' filter; do
        if grep -qxF -- "$filter" <<<"$filters"; then
            fail "$path needs the git filter $filter, which the sandbox lacks; apply the changes to your checkout and push from there"
        fi
    done < <(git diff-tree -r -z --name-only --diff-filter=d "$first_tree" "$tree" | git check-attr -z --stdin filter)
}

# Prints the commit that has the tree $1 on top of the other arguments, leaving out those that another one contains.
commit_tree() {
    local tree=$1 parents=() parent options=()
    shift
    (($# == 0)) || mapfile -t parents < <(git merge-base --independent "$@")
    if ((${#parents[@]} == 1)) && [[ $(git rev-parse "${parents[0]}^{tree}") == "$tree" ]]; then
        echo "${parents[0]}"
        return
    fi
    for parent in "${parents[@]}"; do
        options+=(-p "$parent")
    done
    git commit-tree "${options[@]}" -m "$message" "$tree"
}

push() {
    local commit has_tip=false has_foreign=false
    ! workspace_has "$foreign" || has_foreign=true
    # While the agent has committed nothing since, the branch only grows. Otherwise its own commits take the place of
    # those that were made for it.
    if [[ $extends ]] && [[ $(git merge-base --independent "$extends" "${heads[@]}") == "$extends" ]]; then
        heads=("$extends")
    fi
    commit=$(commit_tree "$tree" "${heads[@]}")
    [[ $tip ]] && ! is_in "$tip" "$commit" || has_tip=true
    echo "$commit $has_tip $has_foreign"
    # The coordinator records the commit, and then lets the gateway pass it.
    read -r
    if [[ -d $theirs/lfs/objects ]]; then
        # Git LFS fails in a repository that has no refs.
        git update-ref HEAD "$commit"
        git lfs push origin "$commit" >&2
    fi
    git push --quiet --force-with-lease="refs/heads/$branch:$tip" origin "$commit:refs/heads/$branch"
}

merge() {
    local ours commit
    ! workspace_has "$tip" || exit "$NOTHING_TO_MERGE"
    # With the last publication as a parent, only what others added to it is merged.
    for ours in $published; do
        is_in "${ours%:*}" "$tip" && workspace_has "${ours#*:}" && heads+=("${ours%:*}") && break
    done
    commit=$(commit_tree "$tree" "${heads[@]}")
    unset GIT_DIR GIT_WORK_TREE GIT_OBJECT_DIRECTORY
    # From here the workspace's own configuration applies, which is safe because this visit cannot push.
    git -c core.hooksPath=/dev/null reset --quiet "$commit"
    git -c core.hooksPath=/dev/null -c commit.gpgSign=false merge --quiet --ff --no-edit -m "Merge $branch" "$tip" >&2 ||
        [[ -f $theirs/MERGE_HEAD ]]
    git diff -z --name-only --diff-filter=U
}

readonly NOTHING_TO_MERGE=3
mkdir "$HOME"
command -v git >/dev/null || fail "the sandbox's image has no git; add it"
[[ -d $theirs/objects ]] || fail "the workspace is no longer a git repository; rewind to a turn in which it was"
mapfile -t heads < <(read_theirs rev-parse --quiet --verify HEAD; read_theirs rev-parse --quiet --verify MERGE_HEAD)
make_repository
git cat-file -e "$start" 2>/dev/null || start=
[[ -z $tip ]] || git fetch --quiet --no-tags --no-recurse-submodules origin "refs/heads/$branch"
tree=$(write_tree)
if [[ $mode == push ]]; then
    first_tree=${start:-$(git mktree </dev/null)}
    refuse_markers
    refuse_unfiltered
    push
else
    merge
fi
