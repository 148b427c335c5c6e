//! From what was seen to who is to blame. Where the evidence does not decide, nobody is.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::transfers;
use super::waits::{self, PendingCollective};
use crate::model::snapshot::{JobSnapshot, RankSnapshot, ThreadActivity, ThreadSnapshot};
use crate::model::{RangeSet, SECOND, Time};

/// No step sleeps for this long on purpose while other ranks wait.
const LONG_SLEEP: Time = 45 * SECOND;
/// After this long with no progress a job is hung, whatever its ranks seem to be doing.
const PATIENCE: Time = 600 * SECOND;
/// A job that was seen to advance is hung only after it has stood for this long, unless the cause cannot pass.
const GRACE: Time = 30 * SECOND;
const MAX_TOLD: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HangVerdict {
    Hung,
    Progressing,
    Undecided,
}

#[derive(Clone, Debug, Serialize)]
pub struct HangDiagnosis {
    pub verdict: HangVerdict,
    pub culprits: Vec<u32>,
    /// The others wait for these, which may yet come.
    pub suspects: Vec<u32>,
    /// A stable word for programs.
    pub reason: &'static str,
    pub text: String,
}

/// The worst last.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum StallSeverity {
    Works,
    /// It computes in one place, or is in a wait that has an end.
    MayGoOn,
    Stuck,
    /// Nothing that the job does will end it.
    Lost,
}

struct Case<'a> {
    look: &'a JobSnapshot,
    meetings: Vec<PendingCollective<'a>>,
    /// The rest are places among the sights. These wait for the device or for other ranks, and those do not.
    waiting: BTreeSet<usize>,
    others: BTreeSet<usize>,
    /// For how long nothing has finished, as far as can be told.
    still: Time,
}

type RanksByOperation = BTreeMap<String, BTreeSet<usize>>;

fn plight_of(thread: &ThreadSnapshot, is_waited_for: bool) -> StallSeverity {
    let timeout = thread.blocked.as_ref().and_then(|it| it.timeout);
    match thread.activity {
        _ if thread.is_stopped() || thread.is_endless => StallSeverity::Lost,
        ThreadActivity::Moves => StallSeverity::Works,
        ThreadActivity::Spins => StallSeverity::MayGoOn,
        ThreadActivity::Stays { .. } if timeout.is_some_and(|it| it > PATIENCE) => StallSeverity::Lost,
        ThreadActivity::Stays { .. } if timeout.is_none() => StallSeverity::Stuck,
        ThreadActivity::Stays { wakeups }
            if is_waited_for && (wakeups >= 2 || timeout > Some(LONG_SLEEP)) =>
        {
            StallSeverity::Stuck
        }
        ThreadActivity::Stays { .. } => StallSeverity::MayGoOn,
    }
}

impl HangDiagnosis {
    fn new(verdict: HangVerdict, reason: &'static str, text: String) -> Self {
        Self {
            verdict,
            culprits: Vec::new(),
            suspects: Vec::new(),
            reason,
            text,
        }
    }

    pub fn of(look: &JobSnapshot) -> Self {
        let is_waiting = |place: &usize| {
            let lead = look.ranks[*place].lead();
            lead.is_waiting() && !lead.is_stopped()
        };
        let (waiting, others) = (0..look.ranks.len()).partition(is_waiting);
        let has_advanced = look.ranks.iter().any(|it| it.has_advanced);
        let still = waits::longest(&look.ranks).max(if has_advanced { 0 } else { look.length });
        let case = Case {
            look,
            meetings: waits::meetings(&look.ranks),
            waiting,
            others,
            still,
        };
        let rules = [
            Case::dead,
            Case::progress,
            Case::mismatch,
            Case::held_up,
            Case::deadlock,
            Case::all_wait,
        ];
        rules
            .iter()
            .find_map(|rule| rule(&case))
            .unwrap_or_else(|| case.nobody_waits())
    }

    /// A job that advanced a moment ago, and shows no fault since, is in the middle of a step.
    pub fn in_the_end(self, look: &JobSnapshot) -> Self {
        let is_recent = look.length < GRACE && look.ranks.iter().any(|it| it.has_advanced);
        match self.verdict == HangVerdict::Undecided && is_recent && self.suspects.is_empty() {
            true => Self::new(
                HangVerdict::Progressing,
                "advancing",
                "It issued collectives or launched work during the look.".into(),
            ),
            false => self,
        }
    }
}

impl Case<'_> {
    fn sight(&self, place: &usize) -> &RankSnapshot {
        &self.look.ranks[*place]
    }

    fn numbers<'p>(&self, places: impl IntoIterator<Item = &'p usize>) -> Vec<u32> {
        places
            .into_iter()
            .map(|place| self.sight(place).rank.rank)
            .collect()
    }

    /// With the verb that goes with them.
    fn who<'p>(&self, places: impl IntoIterator<Item = &'p usize>, [one, many]: [&str; 2]) -> String {
        let ranks: RangeSet = self.numbers(places).into_iter().map(u64::from).collect();
        format!(
            "R{} {}",
            &ranks.labelled("rank")[1..],
            if ranks.count() == 1 { one } else { many }
        )
    }

    fn plight(&self, place: &usize) -> StallSeverity {
        let (sight, is_waited_for) = (self.sight(place), !self.waiting.is_empty());
        let own = plight_of(sight.lead(), is_waited_for);
        let plight = match sight.workers.iter().map(|it| plight_of(it, is_waited_for)).max() {
            Some(worker) if own != StallSeverity::Lost => worker,
            _ if sight.has_busy_helpers && own == StallSeverity::Stuck => StallSeverity::MayGoOn,
            _ => own,
        };
        match plight {
            _ if sight.is_advancing && plight != StallSeverity::Lost => StallSeverity::Works,
            StallSeverity::Stuck
                if self.look.ranks.iter().any(|it| it.has_advanced) && self.look.length < GRACE =>
            {
                StallSeverity::MayGoOn
            }
            _ if self.still > PATIENCE => plight.max(StallSeverity::Stuck),
            _ => plight,
        }
    }

    fn age(&self) -> String {
        format!(
            "Nothing has finished for at least {} s.",
            self.still.max(SECOND) / SECOND
        )
    }

    /// What the first few do, and which collective each has not entered.
    fn describe(&self, places: &BTreeSet<usize>) -> String {
        let mut alike: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        places
            .iter()
            .for_each(|place| alike.entry(self.sight(place).doing()).or_default().push(*place));
        let tell = |(doing, places): (&String, &Vec<usize>)| {
            let own = match places.len() {
                1 => format!("{}.", self.who(places, [doing, ""])),
                _ if self.numbers(places).windows(2).all(|it| it[0] == it[1]) => {
                    format!("Each of {} processes {doing}.", places.len())
                }
                _ => format!("Each of r{}.", &self.who(places, [doing, doing])[1..]),
            };
            let missed = self
                .meetings
                .iter()
                .find(|it| it.behind.contains(&places[0]) && !it.waiting.is_empty());
            missed.map_or(own.clone(), |it| {
                format!(
                    "{own} It has not entered {}, in which r{}.",
                    it.name(),
                    &self.who(it.waiting.keys(), ["waits", "wait"])[1..]
                )
            })
        };
        alike
            .iter()
            .take(MAX_TOLD)
            .map(tell)
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Of the first few ranks that wait in one, each after a space.
    fn transfers(&self) -> String {
        let all = self
            .waiting
            .iter()
            .filter_map(|it| transfers::describe(&self.look.ranks, self.sight(it)));
        all.take(2 * MAX_TOLD).map(|it| format!(" {it}")).collect()
    }

    fn dead(&self) -> Option<HangDiagnosis> {
        let (_, host) = self
            .look
            .dead
            .first()
            .filter(|_| self.look.ranks.iter().all(|it| !it.is_advancing))?;
        let ranks: RangeSet = self.look.dead.iter().map(|it| u64::from(it.0)).collect();
        if self.look.ranks.is_empty() {
            return Some(HangDiagnosis::new(
                HangVerdict::Undecided,
                "ended",
                "Every rank that was found has exited since.".into(),
            ));
        }
        let text = format!(
            "No process of {} is left on {host}: it is dead. Look for the cause in its log, and in dmesg.",
            ranks.labelled("rank")
        );
        let numbers = self.look.dead.iter().map(|it| it.0).collect();
        Some(match self.waiting.is_empty() {
            true => HangDiagnosis {
                suspects: numbers,
                ..HangDiagnosis::new(
                    HangVerdict::Undecided,
                    "dead",
                    text + " No other rank waits for it yet.",
                )
            },
            false => HangDiagnosis {
                culprits: numbers,
                ..HangDiagnosis::new(HangVerdict::Hung, "dead", text)
            },
        })
    }

    fn progress(&self) -> Option<HangDiagnosis> {
        let advancing: Vec<usize> = (0..self.look.ranks.len())
            .filter(|it| self.sight(it).is_advancing)
            .collect();
        let text = format!(
            "{} collectives or launching work.",
            self.who(
                advancing.first().map(|_| &advancing)?,
                ["is issuing", "are issuing"]
            )
        );
        let lost: BTreeSet<usize> = self
            .others
            .iter()
            .copied()
            .filter(|it| self.plight(it) == StallSeverity::Lost)
            .collect();
        Some(match lost.is_empty() && self.look.dead.is_empty() {
            true => HangDiagnosis::new(HangVerdict::Progressing, "advancing", text),
            false => HangDiagnosis {
                suspects: self
                    .numbers(&lost)
                    .into_iter()
                    .chain(self.look.dead.iter().map(|it| it.0))
                    .collect(),
                ..HangDiagnosis::new(
                    HangVerdict::Undecided,
                    "partly_advancing",
                    format!("{text} Not all are. {}", self.describe(&lost)),
                )
            },
        })
    }

    /// The ranks of a strict majority are taken to be right.
    fn blame_minority(&self, camps: &RanksByOperation, reason: &'static str, opening: &str) -> HangDiagnosis {
        let told: Vec<String> = camps
            .iter()
            .map(|(what, places)| format!("{} in {what}.", self.who(places, ["is", "are"])))
            .collect();
        let most = camps.values().map(BTreeSet::len).max().unwrap_or(0);
        let (right, wrong): (Vec<&BTreeSet<usize>>, Vec<_>) = camps.values().partition(|it| it.len() == most);
        let doubt = if right.len() > 1 {
            " Nothing says which of them is right."
        } else {
            ""
        };
        let culprits: BTreeSet<&usize> = wrong
            .into_iter()
            .flatten()
            .filter(|it| right.len() == 1 && !right[0].contains(it))
            .collect();
        HangDiagnosis {
            culprits: self.numbers(culprits),
            ..HangDiagnosis::new(
                HangVerdict::Hung,
                reason,
                format!("{opening} {}{doubt}", told.join(" ")),
            )
        }
    }

    fn mismatch(&self) -> Option<HangDiagnosis> {
        let (meeting, camps) = self
            .meetings
            .iter()
            .find_map(|it| Some((it, it.disagreement()?)))?;
        let name = meeting.group.name.as_deref().unwrap_or_default();
        Some(self.blame_minority(
            &camps,
            "mismatch",
            &format!(
                "The ranks are in different collectives at #{} of group {name}.",
                meeting.sequence
            ),
        ))
    }

    /// A rank that does not wait is the cause, unless the groups show that nobody waits for it.
    fn held_up(&self) -> Option<HangDiagnosis> {
        let is_explained = |place: &usize| {
            self.meetings.iter().any(|it| it.waiting.contains_key(place))
                && waits::pending(self.sight(place)).all(|it| it.sequence.is_some())
        };
        let is_behind = |place: &usize| {
            self.meetings
                .iter()
                .any(|it| it.behind.contains(place) && !it.waiting.is_empty())
        };
        let are_explained = self.waiting.iter().all(is_explained);
        let is_needed =
            |place: &usize| is_behind(place) || (!are_explained && !self.others.iter().any(is_behind));
        let needed: BTreeSet<usize> = self.others.iter().copied().filter(is_needed).collect();
        let stuck: BTreeSet<usize> = needed
            .iter()
            .copied()
            .filter(|it| self.plight(it) >= StallSeverity::Stuck)
            .collect();
        let waiters = match needed.iter().any(is_behind) {
            true => String::new(),
            false
                if self
                    .waiting
                    .iter()
                    .any(|it| transfers::awaited(self.sight(it)).is_some()) =>
            {
                self.transfers()
            }
            false => format!(
                " {} for the device or for other ranks.",
                self.who(self.waiting.first().map(|_| &self.waiting)?, ["waits", "wait"])
            ),
        };
        if !stuck.is_empty() {
            let text = format!("{}{waiters}", self.describe(&stuck));
            return Some(HangDiagnosis {
                culprits: self.numbers(&stuck),
                ..HangDiagnosis::new(HangVerdict::Hung, "held_up", text)
            });
        }
        let text = format!(
            "{}{waiters} It may only be slow. {}",
            self.describe(&needed),
            self.age()
        );
        (!needed.is_empty()).then(|| HangDiagnosis {
            suspects: self.numbers(&needed),
            ..HangDiagnosis::new(HangVerdict::Undecided, "held_up", text)
        })
    }

    /// A rank that has yet to issue a collective, and waits for the device in another, never will.
    fn deadlock(&self) -> Option<HangDiagnosis> {
        let cycle = waits::cycle(&self.meetings);
        let is_closed = cycle
            .iter()
            .all(|it| it.behind.iter().any(|place| self.waiting.contains(place)));
        let mut camps: RanksByOperation = cycle
            .iter()
            .map(|it| (it.name(), it.waiting.keys().copied().collect()))
            .collect();
        // With no group to read, the stacks tell as much, if every rank is in a collective's own function.
        if self.look.ranks.iter().all(|it| it.groups.is_empty()) && self.others.is_empty() {
            for place in &self.waiting {
                let function = self
                    .sight(place)
                    .lead()
                    .collective()
                    .filter(|it| !["send", "recv"].iter().any(|end| it.ends_with(end)))?;
                camps.entry(function.to_string()).or_default().insert(*place);
            }
        }
        (camps.len() > 1 && is_closed).then(|| {
            self.blame_minority(
                &camps,
                "deadlock",
                "The ranks wait for each other in different collectives.",
            )
        })
    }

    fn all_wait(&self) -> Option<HangDiagnosis> {
        self.waiting.first()?;
        let verdict = if self.still > PATIENCE {
            HangVerdict::Hung
        } else {
            HangVerdict::Undecided
        };
        let is_idle = |place: &&usize| {
            self.meetings.iter().all(|it| !it.waiting.contains_key(place))
                && waits::pending(self.sight(place)).next().is_none()
        };
        let behind: BTreeSet<usize> = self
            .meetings
            .iter()
            .flat_map(|it| &it.behind)
            .filter(is_idle)
            .copied()
            .collect();
        if !behind.is_empty() {
            let text = format!(
                "{} Its own device has not finished earlier work. {}",
                self.describe(&behind),
                self.age()
            );
            let (mut answer, ranks) = (
                HangDiagnosis::new(verdict, "own_device", text),
                self.numbers(&behind),
            );
            *if verdict == HangVerdict::Hung {
                &mut answer.culprits
            } else {
                &mut answer.suspects
            } = ranks;
            return Some(answer);
        }
        let meeting = self
            .meetings
            .iter()
            .find(|it| it.has_unseen)
            .or(self.meetings.first());
        let place = meeting.map_or("for the device or for other ranks".into(), |it| {
            format!("in {}", it.name())
        });
        let head = format!(
            "{} {place}.",
            self.who(
                meeting
                    .map_or(self.waiting.clone(), |it| it.waiting.keys().copied().collect())
                    .iter(),
                ["waits", "wait"]
            )
        );
        let size = self
            .look
            .ranks
            .iter()
            .filter_map(|it| it.rank.world_size)
            .max()
            .unwrap_or(0);
        let seen: RangeSet = self.look.ranks.iter().map(|it| u64::from(it.rank.rank)).collect();
        let unseen = RangeSet::of_ranges(size.checked_sub(1).map(|last| (0, last.into()))).without(&seen);
        let (reason, rest) = match unseen.is_empty() {
            false => (
                "elsewhere",
                format!(
                    "Nobody here holds them up, so the cause may be off this node, in {}. Look at every rank, with --hosts, --slurm-job or --kube.",
                    unseen.labelled("rank")
                ),
            ),
            true => (
                "device",
                "No rank is missing, so the device is at work, or a device or the network has stopped."
                    .into(),
            ),
        };
        Some(HangDiagnosis::new(
            verdict,
            reason,
            format!("{head}{} {rest} {}", self.transfers(), self.age()),
        ))
    }

    fn nobody_waits(&self) -> HangDiagnosis {
        let best = self
            .others
            .iter()
            .map(|it| self.plight(it))
            .min()
            .unwrap_or(StallSeverity::MayGoOn);
        let stuck: BTreeSet<usize> = self
            .others
            .iter()
            .copied()
            .filter(|it| self.plight(it) >= StallSeverity::Stuck)
            .collect();
        let text = self.describe(if stuck.is_empty() { &self.others } else { &stuck });
        match best {
            _ if self.others.is_empty() => HangDiagnosis::new(
                HangVerdict::Undecided,
                "unseen",
                "No rank could be looked at.".into(),
            ),
            StallSeverity::Works if stuck.is_empty() => HangDiagnosis::new(
                HangVerdict::Progressing,
                "working",
                "The host's work goes on, and no rank waits for another.".into(),
            ),
            StallSeverity::Works | StallSeverity::MayGoOn => HangDiagnosis {
                suspects: self.numbers(&stuck),
                ..HangDiagnosis::new(
                    HangVerdict::Undecided,
                    "host",
                    format!("{text} No rank waits for another, so this may be a long step."),
                )
            },
            _ if self.others.len() == 1 => HangDiagnosis {
                culprits: self.numbers(&stuck),
                ..HangDiagnosis::new(HangVerdict::Hung, "host", text)
            },
            _ => HangDiagnosis::new(
                HangVerdict::Hung,
                "host",
                format!("{text} Every rank is stuck on its host, so look for what they share."),
            ),
        }
    }
}
