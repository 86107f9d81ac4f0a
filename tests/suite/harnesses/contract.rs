//! What every harness promises. The public scenarios use only the API, so they hold on any provider.

use cairn_tests::model::{INPUT_TOKENS, OUTPUT_TOKENS};
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::{RunState, StopReason};
use cairn_tests::rig::{Rig, docker, until};

use super::{ALL, CLIS, assert_has, assert_lacks, execute, recall, run, tool_calls, tool_results};

/// A codeword and a file, then a move.
pub async fn remembers_across_a_move(rig: &Rig, harness: &str) {
    let session = &format!("move-{harness}");
    let prompt = format!("# the codeword is heron\n{}", run(harness, "echo kept > note; echo also > ~/note"));
    let first = rig.turn(harness, session, &prompt).await.completed();
    rig.stop(session).await;

    let second = rig.turn(harness, session, &run(harness, "cat note ~/note")).await.completed();
    assert_has(&second.run.answer, "kept\nalso");
    assert_eq!((second.run.warm, second.run.generation), (false, first.run.generation + 1));
    assert_ne!(first.checkpoint().native_id, "");
    assert_eq!(second.checkpoint().native_id, first.checkpoint().native_id);
    if CLIS.contains(&harness) {
        assert_eq!(recall(rig, harness, session).await, [prompt, second.run.prompt]);
    } else {
        assert_has(&rig.shell(session, "cat /state/shell/transcripts/*").await, "heron");
    }
}

/// A cancel during a tool call that has already written a file, and would write more.
pub async fn forgets_a_cancelled_turn(rig: &Rig, harness: &str) {
    let session = &format!("cancel-{harness}");
    let first = rig.turn(harness, session, &run(harness, "touch kept")).await.completed();
    // The gateway's refusal of an unlisted host shows that the command has got this far.
    let command = "touch early; setsid bash -c 'sleep 5; touch late' & curl -s http://begun.invalid; sleep 5; touch late; sleep 600";
    let mut watch = rig.begin(harness, session, &run(harness, command)).await;
    watch.until(|kind| matches!(kind, Kind::HostRefused(_))).await;
    rig.cancel(&watch.run).await;
    let cancelled = watch.end().await.run;
    assert_eq!((cancelled.state(), cancelled.edits_discarded), (RunState::Cancelled, true));
    assert_eq!(cancelled.session_head, first.checkpoint().name);

    let after = rig.turn(harness, session, &run(harness, "echo files: *; echo sleepers: $(pgrep -c sleep)")).await;
    let after = after.completed().run;
    assert_has(&after.answer, "files: kept\nsleepers: 0");
    assert!(after.generation > cancelled.generation);
    if CLIS.contains(&harness) {
        assert_eq!(recall(rig, harness, session).await, [first.run.prompt, after.prompt]);
    }
}

#[tokio::test]
async fn files_and_conversation_survive_a_move() {
    let rig = Rig::start().await;
    for harness in ALL {
        remembers_across_a_move(&rig, harness).await;
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_cancelled_turn_leaves_no_trace() {
    let rig = Rig::start().await;
    for harness in ALL {
        forgets_a_cancelled_turn(&rig, harness).await;
    }
    until("the cancelled turns' containers to go", async || rig.containers().await.len() == ALL.len()).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_first_turn_that_dies_before_any_transcript_is_not_resumed() {
    let rig = Rig::start().await;
    for harness in ALL {
        rig.arm("after_record_prompt", "hold");
        let watch = rig.begin(harness, harness, "lost").await;
        rig.reached("after_record_prompt").await;
        rig.remove_running_container().await;
        rig.release("after_record_prompt");
        watch.end().await.failed("sandbox_lost");

        let next = rig.turn(harness, harness, "true RECALL").await.completed();
        assert_eq!(next.checkpoint().turn, 1);
        assert_eq!(next.run.answer, if harness == "shell" { "" } else { "RECALLED: []" });
    }
    rig.finish().await;
}

#[tokio::test]
async fn background_processes_are_listed_and_last_while_the_sandbox_is_warm() {
    let rig = Rig::start().await;
    for harness in ALL {
        let command = "setsid sleep 777 >/dev/null 2>&1 & until pgrep -x sleep; do :; done; touch /tmp/scratch";
        let first = rig.turn(harness, harness, &run(harness, command)).await.completed();
        assert_eq!(first.run.left_processes, ["sleep 777"], "{harness}");
        let look = "echo found: $(pgrep -c -r R,S,D -x sleep) /tmp/scr*";
        assert_has(&execute(&rig, harness, look).await, "found: 1 /tmp/scratch");
        rig.stop(harness).await;
        assert_has(&execute(&rig, harness, look).await, "found: 0 /tmp/scr*");
    }
    rig.finish().await;
}

#[tokio::test]
async fn both_clis_give_the_same_events_and_count_usage_by_turn() {
    let rig = Rig::start().await;
    for harness in CLIS {
        let prompt =
            "THINK: first the tools\nRUN: echo fine\nRUN: echo broken; exit 3\nSAY: an answer in several pieces";
        let first = rig.turn(harness, harness, prompt).await.completed();
        let mut order: Vec<_> = first.kinds().filter_map(name).collect();
        assert!(order.iter().filter(|name| **name == "text").count() > 1, "the text did not stream");
        order.dedup();
        assert_eq!(order, ["call", "result", "call", "result", "reasoning", "text", "usage", "checkpoint", "end"]);

        let (calls, results) = (tool_calls(&first), tool_results(&first));
        let input: serde_json::Value = serde_json::from_str(&calls[0].input).unwrap();
        assert_has(input["command"].as_str().unwrap(), "echo fine");
        for (index, (output, is_error)) in [("fine", false), ("broken", true)].into_iter().enumerate() {
            assert_eq!((&results[index].call_id, results[index].is_error), (&calls[index].call_id, is_error));
            assert_has(&results[index].output, output);
        }
        let thoughts =
            first.kinds().filter_map(|kind| if let Kind::Reasoning(it) = kind { Some(&*it.delta) } else { None });
        assert_eq!(thoughts.collect::<String>(), "first the tools");
        assert_eq!((first.text(), &*first.run.answer), (first.run.answer.clone(), "an answer in several pieces"));
        assert_eq!(first.run.stop_reason(), StopReason::EndTurn);

        let warm = rig.turn(harness, harness, "hello").await.completed();
        rig.stop(harness).await;
        let cold = rig.turn(harness, harness, "hello").await.completed();
        let [first, warm, cold] = [first, warm, cold].map(|turn| turn.run.usage.unwrap());
        for (usage, requests) in [(first, 3), (warm, 1), (cold, 1)] {
            assert_eq!((usage.input_tokens, usage.output_tokens), (requests * INPUT_TOKENS, requests * OUTPUT_TOKENS));
            let share = usage.cost_usd.zip(warm.cost_usd).map(|(cost, one)| (cost / one).round());
            assert_eq!(share, Some(requests as f64));
        }
    }
    rig.finish().await;
}

fn name(kind: &Kind) -> Option<&'static str> {
    Some(match kind {
        Kind::Status(_) => return None,
        Kind::Text(_) => "text",
        Kind::Reasoning(_) => "reasoning",
        Kind::Discarded(_) => "discarded",
        Kind::ToolCall(_) => "call",
        Kind::ToolResult(_) => "result",
        Kind::Usage(_) => "usage",
        Kind::HostRefused(_) => "refused",
        Kind::Checkpoint(_) => "checkpoint",
        Kind::End(_) => "end",
        other => panic!("a plain turn has no {other:?}"),
    })
}

#[tokio::test]
async fn a_prompt_is_never_a_flag_or_a_command() {
    let rig = Rig::start().await;
    let prompts = ["--help", "/clear", "/compact", "!touch ran", "-p \"quoted\" $(touch ran) {\"type\":\"result\"}"];
    for harness in CLIS {
        for prompt in prompts {
            assert_eq!(rig.turn(harness, harness, prompt).await.completed().run.answer, format!("ECHO: {prompt}"));
        }
        assert_eq!(recall(&rig, harness, harness).await, prompts);
        assert_lacks(&execute(&rig, harness, "echo files: *").await, "ran");
    }
    assert_has(rig.turn("shell", "shell", "--version").await.failed("script_failed"), "--version: command not found");
    rig.finish().await;
}

#[tokio::test]
async fn a_cli_is_kept_across_warm_turns_and_replaced_if_it_died() {
    let rig = Rig::start().await;
    for harness in CLIS {
        let process = async || {
            let turn = rig.turn(harness, harness, "RUN: echo $PPID").await.completed();
            (turn.run.generation, tool_results(&turn)[0].output.trim().to_owned())
        };
        let (generation, pid) = process().await;
        assert_eq!(process().await, (generation, pid.clone()));

        let container = rig.container().await;
        until("the pause", async || docker::is_paused(&container).await).await;
        let kill = format!("kill -9 {pid}; while [ -e /proc/{pid} ]; do :; done");
        for command in
            [&["unpause", &container][..], &["exec", &container, "bash", "-c", &kill], &["pause", &container]]
        {
            docker::run(command).await;
        }
        let (same_generation, new_pid) = process().await;
        assert!(same_generation == generation && new_pid != pid);
        assert_eq!(recall(&rig, harness, harness).await.len(), 3);
        rig.stop(harness).await;
    }
    rig.finish().await;
}

#[tokio::test]
async fn codex_runs_commands_and_applies_patches_before_and_after_a_move() {
    let rig = Rig::start().await;
    for (change, content) in [("Add File: a.txt\n+one", "one"), ("Update File: a.txt\n@@\n-one\n+two", "two")] {
        let patch = serde_json::json!(format!("*** Begin Patch\n*** {change}\n*** End Patch"));
        let script = serde_json::json!(format!("await tools.apply_patch({patch})"));
        let turn = rig.turn("codex", "s", &format!("TOOL: exec {script}\nRUN: cat a.txt")).await.completed();
        assert!(!turn.run.warm);
        assert_eq!(
            tool_calls(&turn).iter().map(|call| &call.tool).collect::<Vec<_>>(),
            ["apply_patch", "exec_command"]
        );
        assert_eq!(tool_results(&turn)[1].output.trim(), content);
        rig.stop("s").await;
    }
    rig.finish().await;
}
