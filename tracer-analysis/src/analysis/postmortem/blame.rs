//! What a rule concludes, and the words that all rules share.

use super::advice;
use super::graph::WaitGraph;
use super::job::Job;
use super::memory::OutOfMemory;
use super::result::Verdict;
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, LogLine, Stage, Symptom, Wait};

/// More members than this are counted, and not named.
const MAX_NAMED: usize = 3;
/// A longer list of ranks is cut.
const MAX_LIST_LENGTH: usize = 60;

/// What the rules look at.
pub struct Case<'a> {
    pub job: Job<'a>,
    pub graph: WaitGraph,
}

/// The conclusion of a rule. Members are given by their positions.
pub struct Blame {
    pub verdict: Verdict,
    pub cause: Cause,
    pub text: String,
    pub advice: String,
    pub culprits: Vec<usize>,
    pub suspects: Vec<usize>,
    pub evidence: Vec<LogLine>,
    pub out_of_memory: Option<OutOfMemory>,
}

impl Blame {
    pub fn found(cause: Cause, culprits: Vec<usize>, text: String) -> Self {
        Self {
            verdict: Verdict::Found,
            cause,
            text,
            advice: advice::remedy(cause).into(),
            culprits,
            suspects: Vec::new(),
            evidence: Vec::new(),
            out_of_memory: None,
        }
    }

    pub fn undecided(cause: Cause, suspects: Vec<usize>, text: String) -> Self {
        Self {
            verdict: Verdict::Undecided,
            suspects,
            ..Self::found(cause, Vec::new(), text)
        }
    }

    /// Makes the culprits suspects, for this reason.
    pub fn doubted(mut self, reason: &str) -> Self {
        self.verdict = Verdict::Undecided;
        self.text = format!("{} {reason}", self.text.trim_end());
        self.suspects.splice(..0, std::mem::take(&mut self.culprits));
        self
    }

    pub fn with_evidence(mut self, lines: impl IntoIterator<Item = LogLine>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn with_advice(self, advice: String) -> Self {
        Self { advice, ..self }
    }
}

impl Case<'_> {
    /// Such as `rank 9`, `ranks 4-6` or `12 processes`.
    pub fn names(&self, members: &[usize]) -> String {
        let ranks: Option<Vec<u32>> = members
            .iter()
            .map(|index| self.job.members[*index].log.rank)
            .collect();
        if let Some(ranks) = ranks {
            return list_of_ranks(&RangeSet::of_ranks(ranks));
        }
        if members.len() > MAX_NAMED {
            return tr!("{count} processes", count = members.len());
        }
        let names: Vec<String> = members
            .iter()
            .map(|index| self.job.members[*index].party().short_name())
            .collect();
        names.join(phrase(" and "))
    }

    /// [`Self::names`], at the start of a sentence.
    pub fn subject(&self, members: &[usize]) -> String {
        let mut names = self.names(members);
        if let Some(first) = names.get_mut(..1) {
            first.make_ascii_uppercase();
        }
        names
    }

    /// The members that gave up waiting.
    pub fn waiting(&self) -> Vec<usize> {
        (0..self.job.members.len())
            .filter(|index| self.job.members[*index].is_waiting())
            .collect()
    }

    /// The wait of this member that says most.
    pub fn main_wait(&self, index: usize) -> Option<(&Symptom, &Wait)> {
        let waits = self.job.members[index].log.waits();
        waits.min_by_key(|(_, wait)| {
            (
                wait.stage,
                wait.operation.is_none(),
                wait.index.is_none(),
                wait.peers.is_empty(),
            )
        })
    }

    /// The lines of this member's main wait.
    pub fn wait_lines(&self, index: usize) -> Vec<LogLine> {
        self.main_wait(index)
            .map(|(symptom, _)| symptom.lines())
            .unwrap_or_default()
    }

    /// Who waited for this member and where, as a sentence, and the lines that show it.
    pub fn describe_waiters(&self, index: usize) -> (String, Vec<LogLine>) {
        let mut waiters = self.graph.waiters(index);
        let Some((first, edge)) = waiters.first().copied() else {
            return Default::default();
        };
        waiters.retain(|(_, other)| other.is_named == edge.is_named);
        let symptom = &self.job.members[first].log.symptoms[edge.symptom];
        let mut members: Vec<usize> = waiters.into_iter().map(|(waiter, _)| waiter).collect();
        members.dedup();
        let name = self.names(&[index]);
        let deed = match symptom.wait() {
            None => tr!("reported {name} through HCCL's heartbeat", name),
            Some(wait) if edge.is_named => tr!("waited for {name} {place}", name, place = place(wait)),
            Some(wait) if wait.stage == Stage::Disconnected => {
                tr!("lost a peer {place}", place = place(wait))
            }
            Some(wait) => tr!("timed out {place}", place = place(wait)),
        };
        (
            tr!("{subject} {deed}.", subject = self.subject(&members), deed),
            symptom.lines(),
        )
    }

    /// A sentence about the ranks without a log, with a space in front. It is empty if there are none.
    pub fn describe_missing(&self) -> String {
        if self.job.missing_ranks.is_empty() {
            return String::new();
        }
        tr!(
            " There is no log of {ranks}.",
            ranks = list_of_ranks(&self.job.missing_ranks)
        )
    }
}

fn list_of_ranks(ranks: &RangeSet) -> String {
    let list = ranks.labelled("rank");
    match list
        .get(..MAX_LIST_LENGTH)
        .and_then(|start| start.rsplit_once(','))
    {
        Some((start, _)) => tr!("{start} and more ({count} in all)", start, count = ranks.count()),
        None => list,
    }
}

/// Where a wait was, such as `in AllReduce #3`.
pub fn place(wait: &Wait) -> String {
    let index = wait.index.map(|index| format!(" #{index}")).unwrap_or_default();
    let location = wait
        .location
        .as_ref()
        .map(|frame| tr!(", called in {frame}", frame))
        .unwrap_or_default();
    match (wait.stage, &wait.operation) {
        (Stage::Gathering | Stage::Joining, _) => phrase("while a communicator was set up").into(),
        (Stage::Linking, Some(operation)) => tr!("while a link for {operation} was set up", operation),
        (Stage::Linking, None) => phrase("while a link was set up").into(),
        (Stage::Sending, _) => phrase("until RDMA gave up").into(),
        (Stage::Copying, _) => phrase("in a copy that failed").into(),
        (_, Some(operation)) => tr!("in {operation}{index}{location}", operation, index, location),
        (Stage::Unknown, None) => phrase("in a call that waits for the device or for other ranks").into(),
        (_, None) => phrase("in a collective").into(),
    }
}
