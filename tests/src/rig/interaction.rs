//! Shorthands for working with a turn while it runs, and for visits.

use cairn_shared::proto::v1::event::Kind;
use cairn_shared::proto::v1::*;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{Client, Turn, WAIT_TIMEOUT, Watch};

/// A visit whose command has started. Dropping it ends the call.
pub struct Visit {
    sender: mpsc::Sender<VisitRequest>,
    replies: Streaming<VisitResponse>,
    pub output: String,
    pub error_output: String,
}

pub fn visit_of(checkpoint: &str, script: &str) -> VisitStart {
    let command = ["bash", "-c", script].map(str::to_owned).into();
    VisitStart { checkpoint: checkpoint.to_owned(), command, ..VisitStart::default() }
}

impl Client {
    /// Returns whether the harness has it. Its id is its text, so sending the same text again is a repeat.
    pub async fn steer(&self, run: &Run, text: &str) -> Result<bool, Status> {
        let steer_id = text.chars().filter(char::is_ascii_alphanumeric).take(40).collect::<String>().to_lowercase();
        let request = SteerRunRequest { name: run.name.clone(), text: text.to_owned(), steer_id };
        Ok(self.runs().steer_run(request).await?.into_inner().delivered)
    }

    pub async fn interrupt(&self, run: &Run) -> Result<Run, Status> {
        Ok(self.runs().interrupt_run(InterruptRunRequest { name: run.name.clone() }).await?.into_inner().run.unwrap())
    }

    pub async fn recover(&self, run: &Run) -> Result<Checkpoint, Status> {
        Ok(self
            .runs()
            .recover_run(RecoverRunRequest { name: run.name.clone() })
            .await?
            .into_inner()
            .checkpoint
            .unwrap())
    }

    pub async fn open_requests(&self) -> Vec<Request> {
        self.requests().list_requests(ListRequestsRequest::default()).await.unwrap().into_inner().requests
    }

    pub async fn answer(&self, request: &Request, decision: Decision, text: &str) -> Result<Request, Status> {
        let answer = Some(Answer { decision: decision.into(), text: text.to_owned() });
        let request = AnswerRequestRequest { name: request.name.clone(), answer, answer_id: String::new() };
        Ok(self.requests().answer_request(request).await?.into_inner().request.unwrap())
    }

    pub async fn visit(&self, start: VisitStart) -> Result<Visit, Status> {
        let (sender, requests) = mpsc::channel(16);
        sender.try_send(VisitRequest { item: Some(visit_request::Item::Start(start)) }).unwrap();
        let replies = self.visits().visit(ReceiverStream::new(requests)).await?.into_inner();
        let mut visit = Visit { sender, replies, output: String::new(), error_output: String::new() };
        assert!(matches!(visit.next().await?, visit_response::Item::Started(_)));
        Ok(visit)
    }

    /// A visit whose script must succeed. Returns what it printed, trimmed.
    pub async fn exec(&self, checkpoint: &str, script: &str) -> String {
        let mut visit = self.visit(visit_of(checkpoint, script)).await.unwrap();
        assert_eq!(visit.end().await.exit_code, 0, "{}", visit.error_output);
        visit.output.trim().to_owned()
    }
}

impl Visit {
    pub async fn send(&self, item: visit_request::Item) {
        self.sender.send(VisitRequest { item: Some(item) }).await.unwrap();
    }

    pub async fn next(&mut self) -> Result<visit_response::Item, Status> {
        let reply = timeout(WAIT_TIMEOUT, self.replies.message()).await.expect("the visit hangs")?;
        let item = reply.and_then(|reply| reply.item).expect("the visit has an end");
        match &item {
            visit_response::Item::Output(data) => self.output += &String::from_utf8_lossy(data),
            visit_response::Item::ErrorOutput(data) => self.error_output += &String::from_utf8_lossy(data),
            _ => {}
        }
        Ok(item)
    }

    pub async fn until_output(&mut self, wanted: &str) {
        while !self.output.contains(wanted) {
            self.next().await.unwrap();
        }
    }

    pub async fn end(&mut self) -> VisitEnd {
        loop {
            if let visit_response::Item::End(end) = self.next().await.unwrap() {
                return end;
            }
        }
    }
}

impl Watch {
    pub async fn until_request(&mut self) -> Request {
        let Kind::RequestOpened(request) = self.until(|kind| matches!(kind, Kind::RequestOpened(_))).await else {
            unreachable!()
        };
        request
    }
}

impl Turn {
    /// How each request ended, in the order in which they were opened. Each must have ended exactly once.
    #[track_caller]
    pub fn resolutions(&self) -> Vec<&Resolution> {
        let opened =
            self.kinds().filter_map(|kind| if let Kind::RequestOpened(request) = kind { Some(request) } else { None });
        let resolved: Vec<_> = self
            .kinds()
            .filter_map(|kind| if let Kind::RequestResolved(it) = kind { Some(it) } else { None })
            .collect();
        let in_order: Vec<_> =
            opened.map(|request| *resolved.iter().find(|it| it.request == request.name).unwrap()).collect();
        assert_eq!(in_order.len(), resolved.len());
        in_order
    }

    pub fn steers(&self) -> Vec<&Steer> {
        self.kinds().filter_map(|kind| if let Kind::Steer(steer) = kind { Some(steer) } else { None }).collect()
    }
}
