//! Answers that a person types in place, to one request at a time.

use std::collections::VecDeque;

use cairn_client::v1::event::Kind;
use cairn_client::v1::request::Subject;
use cairn_client::v1::{Answer, Decision, Event, Question, Request};

/// A run's open requests, oldest first.
#[derive(Default)]
pub struct OpenRequests(VecDeque<Request>);

impl OpenRequests {
    /// The one to ask about.
    pub fn first(&self) -> Option<&Request> {
        self.0.front()
    }

    /// Returns whether the event changed which request is first.
    pub fn follow(&mut self, event: &Event) -> bool {
        let before = self.first().map(|request| request.name.clone());
        match &event.kind {
            Some(Kind::RequestOpened(request)) if request.subject.is_some() => self.0.push_back(request.clone()),
            Some(Kind::RequestResolved(resolution)) => self.remove(&resolution.request),
            _ => {}
        }
        before.as_ref() != self.first().map(|request| &request.name)
    }

    /// For a request whose answer was not accepted.
    pub fn put_back(&mut self, request: Request) {
        self.0.push_front(request);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|request| request.name != name);
    }
}

/// `None` for an empty line. Only a plain yes allows anything: any other text denies, and is given as the reason.
pub fn read_answer(request: &Request, line: &str) -> Option<Answer> {
    let line = Some(line.trim()).filter(|line| !line.is_empty())?;
    let (decision, text) = match (request.subject.as_ref()?, &*line.to_lowercase()) {
        (Subject::Question(question), _) => {
            (Decision::Reply, chosen(question, line).unwrap_or_else(|| line.to_owned()))
        }
        (Subject::ClientCall(_), _) => (Decision::Reply, line.to_owned()),
        (_, "y" | "yes" | "allow") => (Decision::Allow, String::new()),
        (Subject::Approval(_) | Subject::Host(_), "a" | "all" | "always") => (Decision::AllowForRun, String::new()),
        (_, "n" | "no" | "deny") => (Decision::Deny, String::new()),
        _ => (Decision::Deny, line.strip_prefix("n ").unwrap_or(line).to_owned()),
    };
    Some(Answer { decision: decision.into(), text })
}

/// The labels of the choices, if the line is only their numbers.
fn chosen(question: &Question, line: &str) -> Option<String> {
    let label = |number: &str| Some(&*question.choices.get(number.parse::<usize>().ok()?.checked_sub(1)?)?.label);
    let labels: Vec<&str> = line.split([',', ' ']).filter(|word| !word.is_empty()).map(label).collect::<Option<_>>()?;
    (labels.len() == 1 || labels.len() > 1 && question.multiple).then(|| labels.join(", "))
}

#[cfg(test)]
mod tests {
    use cairn_client::v1::{Approval, Choice};

    use super::*;

    fn check(subject: &Subject, line: &str, expected: Option<(Decision, &str)>) {
        let answer = read_answer(&Request { subject: Some(subject.clone()), ..Request::default() }, line);
        assert_eq!(answer.as_ref().map(|answer| (answer.decision(), &*answer.text)), expected, "{line:?}");
    }

    #[test]
    fn only_a_plain_yes_allows() {
        let approval = &Subject::Approval(Approval::default());
        check(approval, " Y ", Some((Decision::Allow, "")));
        check(approval, "a", Some((Decision::AllowForRun, "")));
        check(approval, "no", Some((Decision::Deny, "")));
        check(approval, "n use make", Some((Decision::Deny, "use make")));
        check(approval, "yes but only in /tmp", Some((Decision::Deny, "yes but only in /tmp")));
        check(approval, "  ", None);
    }

    #[test]
    fn numbers_pick_choices_and_all_else_is_the_reply() {
        let choices = ["Red", "Blue"].map(|label| Choice { label: label.into(), ..Choice::default() }).to_vec();
        let question =
            |multiple| Subject::Question(Question { choices: choices.clone(), multiple, ..Question::default() });
        for (multiple, line, reply) in [
            (false, "2", "Blue"),
            (true, "1, 2", "Red, Blue"),
            (false, "1 2", "1 2"),
            (false, "0", "0"),
            (true, "y", "y"),
        ] {
            check(&question(multiple), line, Some((Decision::Reply, reply)));
        }
    }
}
