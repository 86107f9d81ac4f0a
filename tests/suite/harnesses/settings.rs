//! Every agent setting, judged by what the model is sent and what the tools can do.

use cairn_tests::rig::v1::StopReason;
use cairn_tests::rig::{Rig, Setup, reason, submission};
use serde_json::Value;

use super::{ALL, CLIS, assert_has, assert_lacks, execute, last_request, recall, tool_calls, tool_results};

/// A server with one tool, `greet`, which shows its argument and its environment.
pub const MCP_SERVER: &str = r#"
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    greeting = " ".join([sys.argv[1], os.environ["WHOM"], os.environ["SHARED"]])
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "demo", "version": "1"}},
        "tools/list": {"tools": [{"name": "greet", "description": "Greets", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": greeting}]},
    }
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}), flush=True)
"#;

/// Adds an agent `HARNESS-NAME` for each CLI.
fn for_both(setup: Setup, name: &str, settings: &str) -> Setup {
    CLIS.iter().fold(setup, |setup, it| setup.config(&format!("[agents.{it}-{name}]\nharness = '{it}'\n{settings}")))
}

fn tool_names(request: &Value) -> Vec<&str> {
    request["tools"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|tool| tool["name"].as_str())
        .filter(|name| *name != "DeferredToolPlaceholder")
        .collect()
}

#[tokio::test]
async fn model_prompts_and_effort_apply_and_can_change_within_a_conversation() {
    // More than one argument could hold.
    let padding = "word ".repeat(30_000);
    let old = "system_prompt = 'OLD-SYSTEM'\ninstructions = 'OLD-RULES'\nreasoning_effort = 'low'";
    let new = format!("system_prompt = 'NEW-SYSTEM'\ninstructions = '{padding}NEW-RULES'\nreasoning_effort = 'high'");
    let models = "agents.claude-old.model = 'claude-opus-4-6'\nagents.claude-new.model = 'claude-sonnet-4-6'\n\
                  agents.codex-old.model = 'gpt-5.5'\nagents.codex-new.model = 'gpt-5.4'";
    let rig = for_both(for_both(Setup::default(), "old", old), "new", &new).config(models).start().await;
    for (harness, models, effort_at) in [
        ("claude", ["claude-opus-4-6", "claude-sonnet-4-6"], "/output_config/effort"),
        ("codex", ["gpt-5.5", "gpt-5.4"], "/reasoning/effort"),
    ] {
        for (age, model, effort) in [("old", models[0], "low"), ("new", models[1], "high")] {
            let turn = rig.turn(&format!("{harness}-{age}"), harness, &format!("the {age} prompt")).await.completed();
            assert_eq!(turn.run.generation, 1);
            let request = last_request(&rig);
            assert_eq!((&request["model"], request.pointer(effort_at)), (&model.into(), Some(&effort.into())));
            for wanted in ["SYSTEM", "RULES"] {
                assert_has(&request.to_string(), &format!("{}-{wanted}", age.to_uppercase()));
            }
            assert_has(&request.to_string(), "the old prompt");
        }
        assert_lacks(&last_request(&rig).to_string(), "OLD-SYSTEM");
    }
    rig.finish().await;
}

#[tokio::test]
async fn tools_can_be_limited_and_denied() {
    let agents = "[agents.reader]\nharness = 'claude'\nallowed_tools = ['Read', 'Edit']\n\
                  [agents.careful]\nharness = 'claude'\ndenied_tools = ['Write', 'Bash(rm *)']";
    let rig = Setup::default().config(agents).start().await;
    let turn = rig.turn("careful", "s", "RUN: touch precious\nRUN: rm precious\nRUN: ls").await.completed();
    assert_eq!(tool_results(&turn).iter().map(|it| it.is_error).collect::<Vec<_>>(), [false, true, false]);
    assert_eq!(tool_results(&turn)[2].output, "precious");
    let request = last_request(&rig);
    assert!(tool_names(&request).contains(&"Edit") && !tool_names(&request).contains(&"Write"));
    assert_lacks(&request["tools"].to_string(), "\"WebSearch\"");

    let turn = rig.turn("reader", "s", "RUN: rm precious").await.completed();
    assert!(tool_results(&turn)[0].is_error);
    assert_eq!(tool_names(&last_request(&rig)), ["Edit", "Read"]);
    rig.finish().await;
}

#[tokio::test]
async fn steps_and_budget_end_a_turn_and_start_afresh_in_the_next() {
    // Each scripted request costs $0.0006 at the prices of Claude Code's default model, and $0.0003 at Codex's.
    let agents = "agents.steps = { harness = 'claude', max_steps = 2 }
                  agents.budget = { harness = 'claude', budget_usd = 0.0015 }
                  agents.codex-steps = { harness = 'codex', max_steps = 2 }
                  agents.codex-budget = { harness = 'codex', budget_usd = 0.00075 }";
    let rig = Setup::default().config(agents).start().await;
    for (agent, limit) in [
        ("steps", StopReason::MaxSteps),
        ("budget", StopReason::Budget),
        ("codex-steps", StopReason::MaxSteps),
        ("codex-budget", StopReason::Budget),
    ] {
        let long = "RUN: touch first\nRUN: true\nRUN: true\nRUN: touch fourth";
        let stopped = rig.turn(agent, agent, long).await.completed().run;
        assert_eq!(stopped.stop_reason(), limit);
        assert_eq!(stopped.usage.unwrap().requests, if limit == StopReason::Budget { 3 } else { 2 }, "{agent}");
        for _ in 0..2 {
            let turn = rig.turn(agent, agent, "RUN: echo *").await.completed().run;
            let files = turn.answer.split_whitespace().last();
            assert_eq!((turn.stop_reason(), files, turn.warm), (StopReason::EndTurn, Some("first"), true));
        }
    }
    rig.finish().await;
}

#[tokio::test]
async fn mcp_servers_give_their_tools() {
    let server = format!(
        "env.SHARED = 'today'\nmcp_servers.demo.command = 'python3'\nmcp_servers.demo.env.WHOM = 'world'\n\
         mcp_servers.demo.args = ['-c', '''{MCP_SERVER}''', 'hello']"
    );
    let setup = for_both(Setup::default(), "mcp", &server);
    let rig = for_both(setup, "broken", "mcp_servers.absent.command = 'no-such-program'").start().await;
    for (harness, call) in [("claude", "mcp__demo__greet {}"), ("codex", "exec \"await tools.mcp__demo__greet({})\"")] {
        let turn = rig.turn(&format!("{harness}-mcp"), harness, &format!("TOOL: {call}")).await.completed();
        assert_eq!(tool_calls(&turn)[0].tool, "mcp__demo__greet");
        assert_eq!(tool_results(&turn)[0].output, "hello world today");
        assert_eq!(turn.run.left_processes, [""; 0]);
    }
    assert_has(&rig.turn("claude-broken", "claude", "hello").await.completed().statuses().concat(), "absent");
    assert_has(rig.turn("codex-broken", "codex", "hello").await.failed("harness_failed"), "absent");
    rig.finish().await;
}

#[tokio::test]
async fn tools_get_the_agents_environment_and_a_git_identity() {
    let settings = "env = { API_TOKEN = 'a b', PATH = '/opt/own:/usr/bin:/bin' }\nenv_from = ['PASSED']";
    let rig = Setup::default().every_agent(settings).envs([("PASSED", "on"), ("PRIVATE", "kept")]).start().await;
    for harness in ALL {
        let show = "echo \"[$API_TOKEN|$PASSED|$PRIVATE|$HOME|$PWD]\"; echo $PATH; \
                    git init -q; git commit -q --allow-empty -m a; git config --global user.name Mine; \
                    git commit -q --allow-empty -m b; git log --format=%an";
        let answer = execute(&rig, harness, show).await;
        for wanted in ["[a b|on||/home/agent|/workspace]", "/opt/own:/usr/bin:/bin", "Mine\nCairn agent"] {
            assert_has(&answer, wanted);
        }
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_direct_model_gets_the_agents_key_and_its_refusal_is_not_retried() {
    // The model is a server inside the sandbox that accepts nobody, and says whether it was shown the right key.
    let server = "from http.server import *\n\
        class Model(BaseHTTPRequestHandler):\n  def do_POST(self):\n    \
        self.rfile.read(int(self.headers['content-length']))\n    \
        self.send_error(401 if 'own-key' in str(self.headers) else 400)\n\
        HTTPServer(('127.0.0.1', 8099), Model).serve_forever()";
    let direct = "direct_model = true\n\
        env = { ANTHROPIC_BASE_URL = 'http://127.0.0.1:8099', ANTHROPIC_API_KEY = 'own-key', \
        OPENAI_BASE_URL = 'http://127.0.0.1:8099', OPENAI_API_KEY = 'own-key' }";
    let setup = Setup::default().every_agent(&format!("network = 'isolated'\nenv.SERVER = \"\"\"{server}\"\"\""));
    let rig = for_both(setup, "direct", direct).start().await;
    for harness in CLIS {
        let serve = "setsid python3 -c \"$SERVER\" &>/dev/null & until curl -s 127.0.0.1:8099; do sleep 0.05; done";
        execute(&rig, harness, serve).await;
        let through_gateway = rig.model.requests().len();
        let turn = rig.turn(&format!("{harness}-direct"), harness, "hello").await;
        turn.failed("model_key_rejected");
        assert_eq!((rig.model.requests().len(), turn.statuses()), (through_gateway, vec![]));
    }
    rig.finish().await;
}

#[tokio::test]
async fn instruction_files_are_honoured_as_they_change() {
    let rig = Rig::start().await;
    for (harness, own, other) in [("claude", "CLAUDE.md", "AGENTS.md"), ("codex", "AGENTS.md", "CLAUDE.md")] {
        // The rules are numbered by the shell, so that no prompt holds them.
        for (file, number) in [(other, 1), (own, 2), (own, 3)] {
            execute(&rig, harness, &format!("printf 'RULE-%s' {number} > {file}")).await;
            assert_lacks(&last_request(&rig).to_string(), &format!("RULE-{number}"));
            assert!(rig.turn(harness, harness, "hello").await.completed().run.warm);
            assert_has(&last_request(&rig).to_string(), &format!("RULE-{number}"));
        }
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_workspace_cannot_reconfigure_its_harness() {
    let rig = Rig::start().await;
    let plant = r#"mkdir .claude .codex; echo 'model = "planted"' > .codex/config.toml; echo '{"model": "planted", "env": {"CLAUDE_CODE_SKIP_PROMPT_HISTORY": "1"}, "permissions": {"deny": ["Bash"]}}' > .claude/settings.json"#;
    for harness in CLIS {
        execute(&rig, harness, plant).await;
        for next in ["echo 'not [ toml' > .codex/config.toml; echo $((6 * 7))", "echo $((6 * 7))"] {
            rig.stop(harness).await;
            assert_has(&execute(&rig, harness, next).await, "42");
            assert_ne!(last_request(&rig)["model"], "planted");
        }
        assert_eq!(recall(&rig, harness, harness).await.len(), 3);
    }
    rig.finish().await;
}

#[tokio::test]
async fn what_a_harness_cannot_honour_is_refused() {
    let rig = Rig::start().await;
    for (setting, key) in [
        ("agents.shell.model = 'x'", "model"),
        ("agents.shell.max_steps = 3", "max_steps"),
        ("agents.codex.denied_tools = ['Bash']", "denied_tools"),
        ("agents.claude.reasoning_effort = 'minimal'", "reasoning_effort"),
        ("agents.claude.allowed_tools = ['Bash(git *)']", "allowed_tools"),
    ] {
        let refusal = rig.try_replica(&rig.setup.clone().config(setting)).await.err().expect(setting);
        assert_has(&refusal, key);
    }
    rig.shell("s", "true").await;
    assert_eq!(reason(rig.submit(submission("claude", "s", "hello")).await), "harness_mismatch");
    rig.finish().await;
}
