CARGO ?= cargo
# The last release.
RELEASE = fad5eef
SUITE = $(CARGO) test --locked --workspace --test suite --
# A test's containers and servers keep about one core busy.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))

.PHONY: build image demo test test-upgrade properties lint chaos bench dist test-agentcore tools debug

build: ## target/release/cairn and its supervisor
	$(CARGO) build --locked --workspace --release --bin cairn --bin cairn-supervisor

image: build ## cairn-sandbox:latest
	target/release/cairn image build

demo: image ## Real Claude Code and Codex turns against a scripted model
	$(CARGO) build --locked --workspace --release --bin cairn-scripted-model
	scripts/demo.sh target/release

test: tools debug ## Every test
	$(CARGO) test --locked --workspace --no-fail-fast

test-upgrade: tools debug ## The last release's binaries and image beside today's
	release=$$(scripts/build-release.sh $(RELEASE)) && \
	CAIRN_TEST_RELEASE=$$release $(CARGO) test --locked --workspace --features upgrade --test upgrade

properties: CASES ?= 200000
properties: SEED ?= $(shell date +%s)
properties: ## The property tests, long, with 2 GiB and an hour for each crate. SEED repeats a run.
	PROPTEST_CASES=$(CASES) PROPTEST_RNG_SEED=$(SEED) $(CARGO) test --locked --workspace --lib \
	--config "target.'cfg(unix)'.runner = 'timeout 3600 prlimit --data=2147483648'" properties::

lint: tools ## rustfmt, clippy, shellcheck, ruff, mypy and buf
	scripts/lint.sh

chaos: tools debug ## The long chaos run. CAIRN_CHAOS_SEED repeats one.
	CAIRN_CHAOS_TURNS=1000 CAIRN_CHAOS_FAULTS=200 $(SUITE) chaos --nocapture

bench: tools ## The benchmark. docs/performance.md has the method.
	$(CARGO) build --locked --workspace --release --bins --features bench
	tests/bench/prepare.sh
	target/release/cairn-bench $(CASES)

dist: build ## A release archive in dist/
	scripts/dist.sh target/release

test-agentcore: tools debug ## The provider suite on a real runtime: make test-agentcore ARN=...
	@test -n "$(ARN)" || { echo "give the runtime's ARN: make test-agentcore ARN=arn:aws:..." >&2; exit 2; }
	CAIRN_TEST_RUNTIME_ARN=$(ARN) $(SUITE) providers::agentcore

tools:
	scripts/install-test-tools.sh

debug:
	$(CARGO) build --locked --workspace --bins
