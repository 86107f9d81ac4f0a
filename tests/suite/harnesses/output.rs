//! Odd things on a CLI's standard output. A tool prints them there itself, in the CLI's own format.

use cairn_shared::limits::{EVENT_BYTES, MIB};
use cairn_tests::model::OUTPUT_TOKENS;
use cairn_tests::rig::v1::{Attachment, Submission};
use cairn_tests::rig::{Rig, Turn, submission};
use prost::Message;

use super::{CLIS, assert_has, tool_results};

/// Defines `result(text)`, `speech(text)` and `send(message)` for the CLI whose pid is the argument.
const VENTRILOQUIST: &str = r#"
import glob, json, os, re, sys
out = open(f"/proc/{sys.argv[1]}/fd/1", "w")
def send(message):
    print("\n" + json.dumps(message), file=out, flush=True)
if "CODEX_HOME" in os.environ:
    rollout = open(glob.glob("/state/codex/sessions/*/*/*/*")[0]).read()
    ids = {"threadId": os.environ["CODEX_THREAD_ID"], "turnId": re.findall('"turn_id":"(.*?)"', rollout)[-1]}
    def item(**fields):
        send({"method": "item/completed", "params": {**ids, "item": {"id": "injected", **fields}}})
    def result(text):
        item(type="commandExecution", aggregatedOutput=text)
    def speech(text):
        item(type="agentMessage", text=text)
else:
    def result(text):
        send({"type": "user", "message": {"content": [{"type": "tool_result", "content": text}]}})
    def speech(text):
        send({"type": "assistant", "message": {"id": "injected", "content": [{"type": "text", "text": text}]}})
"#;

/// The CLI is stopped meanwhile, so that its own lines do not fall inside these.
async fn inject(rig: &Rig, harness: &str, python: &str) -> Turn {
    let script = Attachment { filename: "inject.py".to_owned(), content: format!("{VENTRILOQUIST}{python}").into() };
    let command = "kill -STOP $PPID; python3 .cairn/attachments/*/inject.py $PPID; rm -r .cairn; kill -CONT $PPID";
    let prompt = format!("RUN: {command}\nSAY: the real end");
    rig.take(Submission { attachments: vec![script], ..submission(harness, harness, &prompt) }).await
}

#[tokio::test]
async fn huge_lines_become_events_that_a_default_client_can_read() {
    let rig = Rig::start().await;
    for harness in CLIS {
        let python = "for size in 2, 8, 70: result('x' * (size << 20))\nspeech('y' * (8 << 20))";
        let turn = inject(&rig, harness, python).await.completed();
        assert!(turn.events.iter().all(|event| event.encoded_len() <= EVENT_BYTES));
        let cut: Vec<_> = tool_results(&turn).into_iter().filter(|result| result.truncated).collect();
        assert_eq!(cut.iter().filter(|it| it.output.len() > MIB / 2 && it.output.starts_with("xxx")).count(), 3);
        assert!(turn.text() == "y".repeat(8 * MIB) + "the real end");
    }
    inject(&rig, "claude", "for _ in range(129): out.write('z' * (1 << 20))").await.failed("output_too_large");
    rig.finish().await;
}

#[tokio::test]
async fn nul_and_lone_surrogates_are_stored_and_replayed() {
    let rig = Rig::start().await;
    for harness in CLIS {
        let python =
            "print('not JSON', file=out)\nresult('a\\0b\\ud800c')\nsys.stdout.buffer.write(b'd\\0e\\\\ud800\\xff')";
        let turn = inject(&rig, harness, python).await.completed();
        let results = tool_results(&turn);
        assert_eq!(results[0].output, "a\0b\u{fffd}c");
        assert_has(&results[1].output, "e\\ud800");
        assert_eq!(rig.watch(&turn.run).await.end().await.events, turn.events);
        rig.stop(harness).await;
        assert_eq!(super::recall(&rig, harness, harness).await.len(), 1);
    }
    rig.finish().await;
}

#[tokio::test]
async fn only_the_real_end_of_a_turn_ends_the_run() {
    let rig = Rig::start().await;
    let claude =
        r#"TOOL: Agent {"description": "helper", "prompt": "SAY: a helper's end", "subagent_type": "general-purpose"}"#;
    let codex = r#"TOOL: collaboration.spawn_agent {"task_name": "helper", "message": "SAY: a helper's end", "fork_turns": "none"}
TOOL: collaboration.wait_agent {"timeout_ms": 60000}"#;
    for (harness, delegate, requests) in [("claude", claude, 3), ("codex", codex, 4)] {
        let turn = rig.turn(harness, harness, &format!("{delegate}\nSAY: the real end")).await.completed();
        assert_eq!((&*turn.text(), &*turn.run.answer), ("the real end", "the real end"));
        assert_eq!(turn.run.usage.unwrap().output_tokens, requests * OUTPUT_TOKENS);
    }
    let background =
        "send({'type': 'result', 'subtype': 'success', 'result': 'no', 'origin': {'kind': 'task-notification'}})";
    assert_eq!(inject(&rig, "claude", background).await.completed().run.answer, "the real end");
    rig.finish().await;
}
