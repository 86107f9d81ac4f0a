//! What was measured, by name.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::stream_run_response::Item;
use cairn_tests::rig::v1::{Phase, Run, RunState, StreamRunRequest};
use cairn_tests::rig::{Client, submission};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    #[default]
    Seconds,
    Bytes,
    Count,
}

#[derive(Default)]
pub struct Series {
    pub unit: Unit,
    pub values: Vec<f64>,
    pub phases: BTreeMap<Phase, Vec<f64>>,
}

/// In the order of measuring.
#[derive(Default)]
pub struct Results(pub Vec<(String, Series)>);

/// A completed turn, timed from its submission to its `checkpoint` event.
pub struct Timed {
    pub took: Duration,
    pub run: Run,
}

pub async fn timed(client: &Client, agent: &str, session: &str, prompt: &str) -> Timed {
    let request = StreamRunRequest { submission: Some(submission(agent, session, prompt)), after_sequence: 0 };
    let (began, mut took) = (Instant::now(), Duration::ZERO);
    let mut stream = client.runs().stream_run(request).await.unwrap().into_inner();
    loop {
        let Some(Item::Event(event)) = stream.message().await.unwrap().expect("an end").item else { continue };
        match event.kind {
            Some(Kind::Checkpoint(_)) => took = began.elapsed(),
            Some(Kind::End(run)) => {
                assert_eq!(run.state(), RunState::Completed, "{:?}", run.error);
                return Timed { took, run };
            }
            _ => {}
        }
    }
}

impl Timed {
    pub fn phase(&self, phase: Phase) -> Duration {
        let time = self.run.phases.iter().find(|time| time.phase() == phase);
        time.and_then(|time| time.duration?.try_into().ok()).unwrap_or_default()
    }
}

impl Results {
    pub fn add(&mut self, name: &str, unit: Unit, value: f64) -> &mut Series {
        let index = self.0.iter().position(|(other, _)| other == name).unwrap_or_else(|| {
            self.0.push((name.to_owned(), Series { unit, ..Series::default() }));
            self.0.len() - 1
        });
        self.0[index].1.values.push(value);
        &mut self.0[index].1
    }

    pub fn add_time(&mut self, name: &str, took: Duration) -> &mut Series {
        self.add(name, Unit::Seconds, took.as_secs_f64())
    }

    pub fn add_turn(&mut self, name: &str, turn: &Timed) {
        let series = self.add_time(name, turn.took);
        for phase in turn.run.phases.iter().map(|time| time.phase()) {
            series.phases.entry(phase).or_default().push(turn.phase(phase).as_secs_f64());
        }
    }

    pub fn add_stored(&mut self, name: &str, turn: &Timed) {
        self.add(name, Unit::Bytes, turn.run.checkpoint.as_ref().expect("a checkpoint").stored_bytes as f64);
    }

    pub fn get(&self, name: &str) -> Option<&Series> {
        self.0.iter().find(|(other, _)| other == name).map(|(_, series)| series)
    }

    pub fn at(&self, name: &str, percent: usize) -> Option<f64> {
        Some(percentile(&self.get(name)?.values, percent))
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        self.at(name, 50)
    }
}

/// By nearest rank.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}
