//! Diagnoses a whole job from the diagnoses of its worlds, which share no process group. Most jobs have one.

use std::collections::BTreeMap;

use super::diagnosis::HangVerdict::{Hung, Idle, Progressing, Undecided};
use super::diagnosis::{HangDiagnosis, HangReason};
use super::job_state::{JobState, is_in_grace_period};
use super::{idle, rules};
use crate::model::language::phrase;
use crate::model::snapshot::{JobSnapshot, RankSnapshot};

impl HangDiagnosis {
    /// Diagnoses a job from its latest snapshot.
    pub fn of(snapshot: &JobSnapshot) -> Self {
        let mut diagnoses: Vec<Self> = match &split(snapshot)[..] {
            [] => vec![rules::diagnose(&JobState::of(snapshot))],
            worlds => worlds
                .iter()
                .map(|world| rules::diagnose(&JobState::of(world)))
                .collect(),
        };
        if diagnoses.iter().any(|diagnosis| diagnosis.verdict == Progressing) {
            // Ranks that are blocked on their hosts may be waiting for the world that advances.
            diagnoses.retain(|diagnosis| {
                diagnosis.reason != HangReason::Host || diagnosis.has_stopped_culprit(snapshot)
            });
        }
        diagnoses.sort_by_key(Self::urgency);
        let mut worst = diagnoses.remove(0);
        if worst.verdict == Idle {
            return idle::diagnose(snapshot);
        }
        for other in diagnoses.into_iter().filter(|other| !other.culprits.is_empty()) {
            worst.culprits.extend(other.culprits);
            worst.text = format!("{} {}", worst.text, other.text);
        }
        worst.culprits.sort_unstable();
        worst
    }

    /// The diagnosis to give when no further snapshot will be taken.
    ///
    /// A job that advanced a moment ago, and has shown no fault since, is only in the middle of a step.
    pub fn finalized(self, snapshot: &JobSnapshot) -> Self {
        let shows_no_fault = self.verdict == Idle || (self.verdict == Undecided && self.suspects.is_empty());
        if shows_no_fault && is_in_grace_period(snapshot) {
            let text = phrase("It issued collectives or launched work while it was watched.");
            return Self::new(Progressing, HangReason::Advancing, text);
        }
        self
    }

    /// The lowest is reported. Ranks that wait with nobody to blame may be waiting for a world that advances.
    fn urgency(&self) -> u8 {
        match self.verdict {
            Hung if !self.culprits.is_empty() => 0,
            Hung => 1,
            Undecided if !self.suspects.is_empty() => 2,
            Progressing => 3,
            Undecided => 4,
            Idle => 5,
        }
    }

    fn has_stopped_culprit(&self, snapshot: &JobSnapshot) -> bool {
        let is_culprit = |rank: &&RankSnapshot| self.culprits.contains(&rank.rank.rank);
        (snapshot.ranks.iter().filter(is_culprit)).any(|rank| rank.main_thread().is_stopped())
    }
}

/// A snapshot for each world, or none if the job has only one.
fn split(job: &JobSnapshot) -> Vec<JobSnapshot> {
    let mut ranks_by_world: BTreeMap<Option<&str>, Vec<&RankSnapshot>> = BTreeMap::new();
    for rank in &job.ranks {
        let world = rank.rank.role.as_ref().map(|role| role.world.name.as_str());
        ranks_by_world.entry(world).or_default().push(rank);
    }
    if ranks_by_world.len() < 2 {
        return Vec::new();
    }
    let world = |ranks: Vec<&RankSnapshot>| {
        let numbers = ranks[0].rank.ranks_of_world();
        JobSnapshot {
            dead: job
                .dead
                .iter()
                .filter(|dead| numbers.contains(&dead.rank))
                .cloned()
                .collect(),
            ranks: ranks.into_iter().cloned().collect(),
            length: job.length,
            ..JobSnapshot::default()
        }
    };
    ranks_by_world.into_values().map(world).collect()
}
