CARGO ?= cargo
# The last release.
RELEASE = fad5eef
TEST = scripts/with-test-docker.sh $(CARGO) test --locked --workspace
SUITE = $(TEST) --test suite --
# Most tests keep one core busy, and the others wait for a lease or a timeout.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 4)))

# The black-box tests of `make quick`, each a module or a test's full name: the docs, the layers and the parts that need
# no container, then one short scenario for each main path through the server.
QUICK = \
	service::architecture:: service::links:: service::manual:: \
	gateway::guard:: gateway::model:: gateway::repository:: gateway::web_fetch::it_speaks_mcp \
	stores::cache:: stores::local:: checkpoints::hostile::crafted_trees_are_refused \
	disk::a_turn_reads_and_sends_only_its_edit cli::connection:: \
	agentcore::turns::both_clis_survive_a_cut_in_the_middle_of_a_model_response \
	checkpoints::collection::a_repack_that_fails_holds_up_no_deletion \
	checkpoints::fixture::version_1_opens_and_goes_on \
	cli::commands::a_schedule_is_added_edited_triggered_and_removed \
	cli::commands::a_session_is_started_from_a_folder_then_listed_forked_rewound_and_removed \
	files::browsing::any_turn_can_be_listed_and_read_with_no_sandbox \
	replicas::queue::any_replica_cancels_and_the_session_goes_on \
	replicas::takeover::a_restarted_server_goes_on_with_its_turn_and_its_queue \
	team::access:: \
	supervisor::an_older_epoch_is_refused_on_every_call_and_loses_its_tunnels

.PHONY: build image pictures test-install check-macos test-guards demo-image test-kubernetes test-engines test-cgroup-v2 test-pgbouncer console generate demo quick test test-long test-upgrade properties lint chaos bench bench-kubernetes dist test-agentcore test-models tools debug

build: ## target/release/cairn and its supervisor
	$(CARGO) build --locked --workspace --release --bin cairn --bin cairn-supervisor

image: build ## cairn-sandbox:latest
	target/release/cairn image build

console: tools ## clients/console/dist, from its source
	clients/console/build.sh

generate: tools ## The clients' types, the SDK's synchronous half, and the reference of the API and the CLI
	PATH=$$HOME/.cache/cairn/tools/bin:$$PATH cairn-python scripts/generate-client-types.py
	CAIRN_GENERATE=1 $(CARGO) test --locked --workspace --bin cairn reference

demo: demo-image ## A tour, with the real Claude Code and Codex against a scripted model
	scripts/demo.sh target/demo cairn-demo:latest

pictures: tools demo-image ## docs/pictures, from the demo's console
	scripts/demo.sh target/demo cairn-demo:latest $$HOME/.cache/cairn/tools/bin/cairn-python $(CURDIR)/scripts/pictures.py $(CURDIR)/docs/pictures

# It is not optimised, so it has a tag of its own. A later `cairn image build` reuses all of it but the supervisor.
demo-image:
	$(CARGO) build --locked --workspace --profile demo --bins
	target/demo/cairn image build --tag cairn-demo:latest

quick: tools debug ## The unit tests and a few black-box tests, in under a minute
	@tests=$$($(CARGO) test --locked --workspace --test suite -- --list) && for name in $(QUICK); do \
		case "$$tests" in *"$$name"*) ;; *) echo "QUICK names $$name, which matches no test" >&2; exit 1 ;; esac; \
	done
	$(CARGO) test --locked --workspace --lib --bin cairn --quiet
	@$(SUITE) --quiet $(QUICK)

test: tools debug ## Every test
	$(TEST) --no-fail-fast

test-long: tools debug ## The long forms of the tests that `make test` runs with fewer turns
	CAIRN_TEST_TURNS=1000 CAIRN_TEST_REPOSITORIES=100 CAIRN_CHAOS_TURNS=60 CAIRN_CHAOS_FAULTS=16 \
	$(SUITE) many_turns_leave_few_packs_and_little_waste chaos agree_with_git

test-kubernetes: ONLY ?= kubernetes::
test-kubernetes: tools debug ## The provider and the chart, on a real node. It needs root and cgroup v1.
	RUST_TEST_THREADS=3 scripts/with-test-node.sh $(CARGO) test --locked --workspace --test suite -- --ignored $(ONLY)

test-engines: ENGINE = scripts/with-test-engine.sh $(1) $(CARGO) test --locked --workspace --test suite -- --include-ignored
test-engines: tools debug ## The provider suite, whole turns and random histories on Podman, Docker 26 and gVisor. It needs root.
	$(call ENGINE,podman) providers:: --skip agentcore
	$(call ENGINE,docker-26) providers:: --skip agentcore
	$(call ENGINE,gvisor) providers::whole_turns providers::random_histories

test-cgroup-v2: tools debug ## The supervisor on a kernel with cgroup v2. It needs qemu-system-x86_64.
	$(CARGO) test --locked --workspace --test suite -- --ignored cgroup_v2

# One test reads Postgres's counts once the server's connections have closed, and a pooler keeps them open.
test-pgbouncer: tools debug ## The tests of replicas and teams, with PgBouncer in front of Postgres
	CAIRN_TEST_PGBOUNCER=1 $(SUITE) replicas:: team:: limits::database:: --skip chaos \
		--skip a_submission_does_not_count_a_long_queue

test-upgrade: tools debug ## The last release's binaries and image beside today's
	release=$$(scripts/build-release.sh $(RELEASE)) && \
	CAIRN_TEST_RELEASE=$$release $(TEST) --features upgrade --test upgrade

test-install: INSTALL = $(CARGO) install --locked --force --git file://$(CURDIR) --target-dir target --root target/installed/$(1)
test-install: tools debug ## The README's daily loop, with what `cargo install` makes of the last commit
	$(call INSTALL,whole) cairn cairn-supervisor
	$(call INSTALL,client) cairn --no-default-features
	for client in whole client; do \
		CAIRN_TEST_BINARIES=$(CURDIR)/target/installed/whole/bin CAIRN_TEST_CLIENT=$(CURDIR)/target/installed/$$client/bin/cairn \
		$(SUITE) guides::the_readmes_loop || exit 1; \
	done

check-macos: ## Type-checks the client alone for macOS. It needs micromamba.
	scripts/check-macos.sh

test-guards: tools ## Removes each promise's guard in turn, and requires its test to fail. ONLY="4 7" picks some.
	release=$$(scripts/build-release.sh $(RELEASE)) && CAIRN_TEST_RELEASE=$$release python3 scripts/remove-guards.py $(ONLY)

properties: CASES ?= 200000
properties: SEED ?= $(shell date +%s)
properties: ## The property tests, long, with 2 GiB and an hour for each crate. SEED repeats a run.
	PROPTEST_CASES=$(CASES) PROPTEST_RNG_SEED=$(SEED) $(CARGO) test --locked --workspace --lib \
	--config "target.'cfg(unix)'.runner = 'timeout 3600 prlimit --data=2147483648'" properties::

lint: tools ## rustfmt, clippy, shellcheck, ruff, mypy, buf, Biome and tsc
	scripts/lint.sh

chaos: TURNS ?= 5000
chaos: FAULTS ?= 1000
chaos: tools debug ## The long chaos run. It needs root and cgroup v1. CAIRN_CHAOS_SEED repeats one.
	CAIRN_CHAOS_TURNS=$(TURNS) CAIRN_CHAOS_FAULTS=$(FAULTS) scripts/with-test-docker.sh scripts/with-test-node.sh \
	$(CARGO) test --locked --workspace --test suite -- --ignored --nocapture chaos

bench: tools ## The benchmark. docs/performance.md has the method.
	$(CARGO) build --locked --workspace --release --bins --features bench
	tests/bench/prepare.sh
	release=$$(scripts/build-release.sh $(RELEASE) --release) && \
	CAIRN_TEST_RELEASE=$$release target/release/cairn-bench $(CASES)

bench-kubernetes: tools ## Pods beside Docker, and the cost of many sessions, on the test node
	$(CARGO) build --locked --workspace --release --bins --features bench
	tests/bench/prepare.sh usual
	target/release/cairn image build --tag cairn-test:release
	CAIRN_TEST_IMAGE=cairn-test:release scripts/with-test-node.sh target/release/cairn-bench pods sizing

dist: build ## A release archive in dist/
	scripts/dist.sh target/release

test-agentcore: tools debug ## The provider suite on a real runtime: make test-agentcore ARN=...
	@test -n "$(ARN)" || { echo "give the runtime's ARN: make test-agentcore ARN=arn:aws:..." >&2; exit 2; }
	CAIRN_TEST_RUNTIME_ARN=$(ARN) $(CARGO) test --locked --workspace --test suite -- providers::agentcore

test-models: tools debug ## Both CLIs against real models, with the keys in your environment. It costs a little.
	CAIRN_TEST_REAL_MODELS=1 $(CARGO) test --locked --workspace --test suite -- harnesses::any_model --nocapture

tools:
	scripts/install-test-tools.sh

debug:
	$(CARGO) build --locked --workspace --bins
