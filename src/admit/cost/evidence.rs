//! From what is seen of one request and its response to the cost under each limit.

use super::Habits;
use crate::config::{CostPlace, CostSource, Metering, pointer};
use crate::measure::cost::{self, Body, Pointer, Prompt, Usage};
use crate::measure::outcome::Outcome;
use crate::request::Headers;
use crate::units::{Tokens, tokens};

/// What a charge rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    Reported,
    /// It was more than the limit lets one response cost.
    Bounded,
    Refunded,
    // The rest are estimates.
    Aborted,
    Silent,
    Compressed,
}

impl Basis {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reported => "reported",
            Self::Bounded => "bounded",
            Self::Refunded => "refunded",
            Self::Aborted => "aborted",
            Self::Silent => "silent",
            Self::Compressed => "compressed",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    /// It was cut off, by either side.
    Cut,
}

const REFUND: (Tokens, Basis) = (Tokens::ZERO, Basis::Refunded);

#[derive(Default)]
pub struct Evidence {
    /// One reading serves every limit on `llm_usage`.
    llm: Option<Box<(Body<Prompt>, Body<Usage>)>>,
    /// Each with the index of its limit.
    pointers: Vec<(usize, Body<Pointer>)>,
    bytes: f64,
    status: Option<u32>,
    compressed: bool,
    /// The upstream failed it, before the response began or since.
    failed: bool,
    /// The upstream answered, but not by doing the work: an error of the client's, or a redirect.
    declined: bool,
    /// `None` while the response goes on.
    ending: Option<Ending>,
}

impl Evidence {
    /// Makes ready to find the cost under the limit with this index.
    pub fn watch(&mut self, limit: usize, metering: &Metering) {
        match &metering.from {
            Some(CostSource::LlmUsage) => _ = self.llm.get_or_insert_default(),
            Some(CostSource::Place(CostPlace { json_pointer: Some(text), .. }))
                if self.pointers.iter().all(|(known, _)| *known != limit) =>
            {
                let names = pointer(text).unwrap_or_default();
                self.pointers.push((limit, Body::new(Pointer::new(names))));
            }
            _ => {}
        }
    }

    pub fn reads_request(&self) -> bool {
        self.llm.is_some()
    }

    pub fn reads_response(&self) -> bool {
        !self.compressed && (self.llm.is_some() || !self.pointers.is_empty())
    }

    pub fn request_chunk(&mut self, chunk: &[u8]) {
        self.llm.iter_mut().for_each(|llm| llm.0.push(chunk));
    }

    /// Envoy sends the request's body again after an internal redirect.
    pub fn forget_request(&mut self) {
        self.llm.iter_mut().for_each(|llm| llm.0 = Body::default());
    }

    /// Takes the response's headers, and `outcome` if they tell it.
    pub fn response(&mut self, headers: Headers, outcome: Option<Outcome>) {
        self.status = headers.number(":status");
        self.compressed = cost::names_a_coding(headers, "content-encoding");
        self.failed = self.status >= Some(500);
        self.declined = self.status >= Some(300);
        outcome.into_iter().for_each(|outcome| self.note(outcome));
    }

    /// `chunk` is whole if it [reads the response](Self::reads_response).
    pub fn response_chunk(&mut self, chunk: &[u8], size: usize) {
        self.bytes += size as f64;
        if !self.compressed {
            self.llm.iter_mut().for_each(|llm| llm.1.push(chunk));
            self.pointers.iter_mut().for_each(|(_, body)| body.push(chunk));
        }
    }

    pub fn has_response(&self) -> bool {
        self.status.is_some()
    }

    pub fn end(&mut self, ending: Ending, outcome: Outcome) {
        self.ending = Some(ending);
        self.note(outcome);
    }

    fn note(&mut self, outcome: Outcome) {
        self.failed |= matches!(outcome, Outcome::Failed | Outcome::TimedOut);
        self.declined |= outcome == Outcome::Declined;
    }

    /// The tokens that the request has plainly used so far.
    pub fn used(&self, metering: &Metering, habits: &Habits) -> Tokens {
        tokens(match (&metering.from, self.llm.as_deref()) {
            (Some(CostSource::ResponseBytes), _) => self.bytes,
            (Some(CostSource::LlmUsage), Some((prompt, response))) => {
                let usage = &response.watcher;
                usage.reported().unwrap_or(habits.prompt(prompt.watcher.tokens()))
                    + habits.output(usage.unreported())
            }
            _ => 0.0,
        })
    }

    /// The cost that the response states, in `headers` or in its body.
    fn stated(&self, limit: usize, source: &CostSource, headers: Headers) -> Option<f64> {
        match source {
            CostSource::Place(CostPlace { header: Some(name), .. }) => {
                cost::in_header(headers, name)
            }
            _ if self.ending.is_none() => None,
            CostSource::ResponseBytes => Some(self.bytes),
            CostSource::Place(_) => self.pointers.iter().find(|it| it.0 == limit)?.1.watcher.value,
            CostSource::LlmUsage => {
                let usage = &self.llm.as_ref()?.1.watcher;
                // A client may hang up as soon as it has the last event.
                let whole =
                    usage.is_final || self.ending == Some(Ending::Complete) && !usage.failed;
                usage.reported().filter(|_| whole && usage.unreported() == 0.0)
            }
        }
    }

    /// Whether the [`Self::price`] is known. `headers` are those that have just come.
    pub fn is_decisive(&self, limit: usize, metering: &Metering, headers: Headers) -> bool {
        let stated = |source| self.stated(limit, source, headers).is_some();
        self.ending.is_some() || self.is_free(metering) || metering.from.as_ref().is_none_or(stated)
    }

    /// Whether the status, or the lack of one, says that nothing is due.
    fn is_free(&self, metering: &Metering) -> bool {
        match (self.status, &metering.only_status) {
            (Some(status), Some(listed)) => listed.iter().all(|it| u32::from(*it) != status),
            (Some(status), None) => status >= 500,
            (None, _) => self.failed,
        }
    }

    /// What to charge under a limit, where the request would otherwise cost `usual`. Teaches
    /// `habits` what the text of a language model is worth.
    pub fn price(
        &self,
        (limit, metering): (usize, &Metering),
        headers: Headers,
        usual: Tokens,
        habits: &mut Habits,
    ) -> (Tokens, Basis) {
        let source = match &metering.from {
            _ if self.is_free(metering) => return REFUND,
            None => {
                return (usual, if self.has_response() { Basis::Reported } else { Basis::Aborted });
            }
            Some(source) => source,
        };
        let llm = self.llm.as_deref().filter(|_| *source == CostSource::LlmUsage);
        if let Some(cost) = self.stated(limit, source, headers) {
            if let Some((prompt, response)) = llm {
                let (seen, usage) = (prompt.watcher.tokens(), &response.watcher);
                let prompt = usage.reported_prompt().unwrap_or(seen);
                habits.learn_prompt(seen, prompt);
                habits.learn_output(usage.written(), cost - prompt);
            }
            return (tokens(cost), Basis::Reported);
        }
        let basis = match self.ending {
            _ if self.compressed => Basis::Compressed,
            Some(Ending::Complete) => Basis::Silent,
            _ => Basis::Aborted,
        };
        let used = tokens(self.used(metering, habits).0.ceil());
        // What a stream has delivered is paid for however it ends, or a timeout would make it free.
        let is_stream = |body: &Body<Usage>| body.is_events() || body.watcher.reported().is_some();
        if llm.is_some_and(|(_, body)| is_stream(body) && body.watcher.written() > 0.0) {
            return (used, basis);
        }
        let failed = self.failed || llm.is_some_and(|(_, body)| body.watcher.failed);
        match (failed || self.declined) && metering.only_status.is_none() {
            true => REFUND,
            false => (used.max(usual), basis),
        }
    }
}
