//! Takes one of Cairn's turns as a series of Codex's.
//!
//! The first has the prompt. Another follows when a steer came too late for the last, when a person has decided on a
//! plan, or when Codex gave up on something that can be overcome: an overloaded model, a reply that was cut at its limit
//! on length, or a conversation that no longer fits the model.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use cairn_shared::request::{Plan, Subject};
use cairn_shared::turn::{Mode, StopReason};
use cairn_shared::{Failure, Reason};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::exchange::Exchange;
use super::stream::{Fault, fault_of};
use super::{Codex, KIND, launch, schema};
use crate::harness::cli::{context_exceeded, text};
use crate::harness::{Answer, EMPTY_REPLY, Prompt, REPLY_CUT, STEER_DROPPED, transcript};
use crate::interaction::Channels;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(20);
/// How often in a turn a reply that was cut is continued. Claude Code has the same limit.
const MAX_CONTINUATIONS: u32 = 3;
/// With this feature, compacting empties the context. Ordinary compaction keeps up to 20,000 tokens of earlier prompts,
/// which can be too much for a small model.
const EMPTYING_COMPACTION: [&str; 2] = ["-c", "features.token_budget=true"];

/// The items of a turn's input. With none, the model goes on from the conversation as it is.
type Input = Vec<Value>;

struct Turn<'a> {
    exchange: Exchange<'a>,
    prompt: &'a Prompt,
    wants_plan: bool,
    /// Set while the model's server keeps failing: when to give up, and the pauses until then.
    outage: Option<(Instant, ExponentialBackoff)>,
    continuations: u32,
    /// How many times the context has overflowed since the model last replied.
    overflows: u32,
    /// The earlier parts of a reply that was cut and then continued.
    cut_text: String,
    /// Text that the transcript holds once it has the main thread's latest turn.
    last_record: String,
}

pub async fn take(codex: &mut Codex, prompt: &Prompt, channels: &Channels) -> Result<Answer, Failure> {
    let mut turn = Turn {
        exchange: Exchange::new(codex, channels),
        prompt,
        wants_plan: prompt.mode == Mode::Plan,
        outage: None,
        continuations: 0,
        overflows: 0,
        cut_text: String::new(),
        last_record: String::new(),
    };
    let taken = turn.take().await;
    channels.events.usage(turn.exchange.usage);
    taken?;
    transcript::await_record(KIND, &turn.exchange.codex.conversation, turn.last_record).await?;

    let text = turn.cut_text + &turn.exchange.main.stream.last_text;
    if channels.inputs.is_interrupted() {
        if !turn.exchange.steers.is_empty() {
            channels.events.status(STEER_DROPPED).await;
        }
        return Ok(Answer::new(StopReason::Interrupted, &text));
    }
    let answer = Answer::new(StopReason::EndTurn, &text);
    if prompt.output_schema.is_empty() {
        Ok(answer)
    } else {
        answer.with_structured_output(schema::without_fence(&text))
    }
}

/// Marks words of Cairn's own for the model, which would otherwise take them for the user's.
pub fn note(text: &str) -> String {
    format!("<cairn_note>{text}</cairn_note>")
}

fn text_item(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

impl Turn<'_> {
    async fn take(&mut self) -> Result<(), Failure> {
        let inputs = &self.exchange.channels.inputs;
        let mut next = match self.prompt.mode {
            Mode::Compact => self.compact().await?.map_or(Ok(None), |fault| Err(fault.into_failure()))?,
            Mode::Work | Mode::Plan => Some(self.prompt_input()),
        };
        loop {
            if let Some(input) = next {
                next = self.work(input).await?.filter(|_| !inputs.is_interrupted());
                continue;
            }
            self.exchange.await_sub_agents().await?;
            if inputs.is_interrupted() {
                // The interrupt may have come just after a steer ended the wait above.
                self.exchange.wait_for(std::future::pending::<()>()).await?;
                return self.exchange.await_sub_agents().await;
            }
            if self.exchange.steers.is_empty() {
                if inputs.close_if_empty() {
                    return Ok(());
                }
                self.exchange.steers.push_back(inputs.next_steer().await);
            }
            self.cut_text.clear();
            next = Some(self.exchange.steers.drain(..).map(|steer| text_item(&steer)).collect());
        }
    }

    /// Runs one turn of Codex's. Returns the input of the next, if the work is not done.
    async fn work(&mut self, input: Input) -> Result<Option<Input>, Failure> {
        let (parameters, replies_before) = (self.parameters(&input), self.exchange.main.stream.replies);
        let fault = self.run("turn/start", parameters).await?;
        let has_replied = self.exchange.main.stream.replies > replies_before;
        if has_replied {
            self.overflows = 0;
        }
        let stream = &mut self.exchange.main.stream;
        match fault {
            _ if self.exchange.channels.inputs.is_interrupted() => Ok(None),
            None if std::mem::take(&mut stream.has_unread_steer) => Ok(Some(Vec::new())),
            None => match stream.plan.take() {
                Some(plan) => self.propose(plan).await,
                None if stream.ends_with_text => Ok(None),
                None => {
                    stream.last_text.clear();
                    stream.events.status(EMPTY_REPLY).await;
                    Ok(None)
                }
            },
            Some(Fault::Transient(cause)) => self.wait_out(&cause, has_replied).await,
            Some(Fault::ReplyCut) if self.continuations < MAX_CONTINUATIONS => {
                self.continuations += 1;
                if stream.ends_with_text {
                    self.cut_text += &std::mem::take(&mut stream.last_text);
                }
                stream.events.status(REPLY_CUT).await;
                Ok(Some(vec![text_item(&note(
                    "Your reply was cut at its limit on length. Go on from that very point.",
                ))]))
            }
            Some(Fault::ContextFull) => self.make_room(if has_replied { Vec::new() } else { input }).await.map(Some),
            Some(fault) => Err(self.give_up(fault)),
        }
    }

    /// Runs a turn of the main thread, and returns what was wrong if it failed.
    async fn run(&mut self, method: &str, parameters: Value) -> Result<Option<Fault>, Failure> {
        let turn = self.exchange.run(method, parameters).await;
        let turn = turn.inspect_err(|failure| {
            self.exchange.codex.salvage_marker.take_if(|_| failure.reason == Reason::ModelError);
        })?;
        let is_interrupted = turn["status"] == "interrupted";
        let last_field = if is_interrupted { "reason" } else { "last_agent_message" };
        self.last_record = format!("\"turn_id\":{},\"{last_field}\"", turn["id"]);
        match text(&turn["status"]) {
            "completed" => Ok(None),
            "interrupted" if self.exchange.channels.inputs.is_interrupted() => Ok(None),
            "failed" => {
                self.exchange.main.stream.discard_unfinished().await;
                Ok(Some(fault_of(&turn["error"])))
            }
            other => {
                Err(Reason::HarnessFailed
                    .because(format!("codex ended the turn with the status {other:?}; run it again")))
            }
        }
    }

    async fn compact(&mut self) -> Result<Option<Fault>, Failure> {
        self.run("thread/compact/start", json!({})).await
    }

    fn give_up(&mut self, fault: Fault) -> Failure {
        // The next request would be refused for the same conversation.
        if matches!(fault, Fault::ContextFull | Fault::Refused(_)) {
            self.exchange.codex.salvage_marker = None;
        }
        fault.into_failure()
    }

    /// Pauses before the next try, for as long as the operator's `retry_for` allows.
    async fn wait_out(&mut self, cause: &str, has_replied: bool) -> Result<Option<Input>, Failure> {
        let retry_for = Duration::from_millis(self.exchange.codex.recipe.settings.retry_millis);
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_RETRY_DELAY).with_max_delay(LONGEST_RETRY_DELAY);
        // A turn that got as far as a tool's result since the last failure has met a new outage.
        self.outage.take_if(|_| has_replied && !self.exchange.main.stream.ends_with_text);
        let (deadline, pauses) =
            self.outage.get_or_insert_with(|| (Instant::now() + retry_for, pauses.without_max_times().build()));
        let pause =
            pauses.next().unwrap_or(LONGEST_RETRY_DELAY).min(deadline.saturating_duration_since(Instant::now()));
        if pause.is_zero() {
            return Err(Fault::Transient(cause.to_owned()).into_failure());
        }
        let notice = format!("the model's reply failed ({cause:.300}); trying again in {:.1}s", pause.as_secs_f64());
        self.exchange.channels.events.status(&notice).await;
        Ok(self.exchange.wait_for(sleep(pause)).await?.map(|()| Vec::new()))
    }

    /// Makes room in the context, and returns the input to go on with. `unread` is what the model has not replied to. It
    /// is sent again, since compaction may have cut it.
    async fn make_room(&mut self, unread: Input) -> Result<Input, Failure> {
        self.overflows += 1;
        let events = &self.exchange.channels.events;
        if self.overflows == 1 {
            events.status("the conversation no longer fits in the model's context window; compacting it").await;
            match self.compact().await? {
                None => return Ok(unread),
                Some(Fault::ContextFull) => self.overflows += 1,
                Some(fault) => return Err(self.give_up(fault)),
            }
        }
        if self.overflows > 2 {
            return Err(self.give_up(Fault::ContextFull));
        }
        events.status("even a summary does not fit, so the model goes on with only this prompt and the files").await;
        self.exchange.restart(&EMPTYING_COMPACTION).await?;
        if self.compact().await?.is_some() {
            return Err(context_exceeded());
        }
        self.exchange.restart(&[]).await?;
        let warning =
            note("The earlier conversation was dropped for lack of room. The files may hold work on this task.");
        Ok([vec![text_item(&warning)], self.prompt_input()].concat())
    }

    /// Asks a person about a plan. One that is denied without a message ends the turn.
    async fn propose(&mut self, plan: String) -> Result<Option<Input>, Failure> {
        let asking = self.exchange.channels.requests.ask(Subject::Plan(Plan { text: plan }));
        let Some(answer) = self.exchange.wait_for(asking).await? else { return Ok(None) };
        self.wants_plan = !answer.is_yes();
        let verdict = match answer.text() {
            _ if answer.is_yes() => "The plan is accepted. Carry it out.".to_owned(),
            "" => return Ok(None),
            message => format!("The plan is not accepted. {message}"),
        };
        Ok(Some(vec![text_item(&note(&verdict))]))
    }

    fn prompt_input(&self) -> Input {
        let image = |(media_type, data)| json!({ "type": "image", "url": format!("data:{media_type};base64,{data}") });
        let described = Some(&self.prompt.output_schema).filter(|it| !it.is_empty() && self.strict_schema().is_none());
        let described = described.map(|source| text_item(&note(&schema::instruction(source))));
        self.prompt.images().map(image).chain(described).chain([text_item(&self.prompt.text_for_model())]).collect()
    }

    fn strict_schema(&self) -> Option<Value> {
        serde_json::from_str(&self.prompt.output_schema).ok().filter(schema::is_strict)
    }

    /// The policy and the mode outlast a turn, so each turn states them.
    fn parameters(&mut self, input: &Input) -> Value {
        let output_schema = self.strict_schema();
        let codex = &mut *self.exchange.codex;
        let effort = launch::unless_empty(&codex.recipe.settings.reasoning_effort);
        let mode = (std::mem::replace(&mut codex.is_planning, self.wants_plan) != self.wants_plan).then(|| {
            let mode = if self.wants_plan { "plan" } else { "default" };
            json!({ "mode": mode, "settings": { "model": codex.model, "reasoning_effort": effort } })
        });
        let asks = self.wants_plan || !codex.recipe.settings.ask.is_empty();
        json!({
            "input": input,
            "sandboxPolicy": { "type": "dangerFullAccess" },
            "approvalPolicy": if asks { "untrusted" } else { "never" },
            "collaborationMode": mode,
            "effort": effort,
            "outputSchema": output_schema,
        })
    }
}
