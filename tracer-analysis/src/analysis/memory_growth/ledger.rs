//! The memory of all ranks of a host, and the decision which of its rises are reported.

use std::collections::BTreeMap;

use super::candidate::{Candidate, Outlook};
use super::reading::{LimitId, Reading};
use super::series::Series;
use super::trend::{self, Trend};
use super::wording;
use crate::model::Time;
use crate::model::metrics::{MemoryGrowth, MemoryKind, RankMemory};

/// Of the ranks under one limit, those are named that grow at this share of the fastest one's rate.
const MIN_SHARE_OF_FASTEST: f64 = 0.25;

/// The readings of the ranks of one host. The caller chooses a number for each rank.
#[derive(Default)]
pub struct MemoryLedger {
    ranks: BTreeMap<u64, RankAccount>,
    limits: BTreeMap<LimitId, Limit>,
    is_short_look: bool,
}

#[derive(Default)]
struct RankAccount {
    /// Only the figures of the rank's own memory and of its device are kept here.
    newest: RankMemory,
    series: BTreeMap<MemoryKind, Series>,
    limits: Vec<LimitId>,
    reported: BTreeMap<MemoryKind, Reported>,
}

#[derive(Default)]
struct Limit {
    used: u64,
    total: u64,
    series: Series,
}

/// A growth that has been reported. It is withdrawn at a time, unless it is found again.
struct Reported {
    growth: MemoryGrowth,
    until: Time,
}

/// The trends at one moment.
struct Trends {
    of_ranks: BTreeMap<(u64, MemoryKind), Trend>,
    of_limits: BTreeMap<LimitId, Trend>,
}

impl MemoryLedger {
    /// A ledger for a look of under a minute, at a job whose steps are known to be short. It is told of no step.
    pub fn for_short_look() -> Self {
        Self {
            is_short_look: true,
            ..Self::default()
        }
    }

    /// Whether a rank's own memory rises so that a longer look may find a growth.
    pub fn is_rising(&self, rank: u64) -> bool {
        let mut all_series = self
            .ranks
            .get(&rank)
            .into_iter()
            .flat_map(|account| account.series.values());
        all_series.any(trend::may_begin)
    }

    /// Adds a reading. The times of one rank's readings must not decrease.
    pub fn add(&mut self, rank: u64, time: Time, reading: Reading) {
        if self.is_short_look {
            self.on_step_ended(rank);
        }
        let account = self.ranks.entry(rank).or_default();
        let newest = &mut account.newest;
        let (kind, bytes, peak) = match reading {
            Reading::Allocator {
                allocated,
                reserved,
                peak,
            } => {
                newest.allocated_bytes = Some(allocated);
                newest.reserved_bytes = Some(reserved);
                (MemoryKind::Tensors, allocated, Some(peak))
            }
            Reading::Device { used, total } => {
                newest.device_used_bytes = Some(used);
                newest.device_total_bytes = Some(total);
                // The allocator gives its cache back before it fails, so growth of the cache is no danger.
                let others = used.saturating_sub(newest.reserved_bytes.unwrap_or(0));
                (MemoryKind::Device, others, None)
            }
            Reading::Process { used, peak } => {
                newest.host_bytes = Some(used);
                (MemoryKind::Host, used, Some(peak))
            }
            Reading::Workers { used, peak } => {
                newest.workers_bytes = Some(used);
                (MemoryKind::Workers, used, peak)
            }
            Reading::Limit { id, used, total } => {
                if !account.limits.contains(&id) {
                    account.limits.push(id.clone());
                }
                let limit = self.limits.entry(id).or_default();
                limit.used = used;
                limit.total = total;
                limit.series.add(time, used, None);
                return;
            }
        };
        account.series.entry(kind).or_default().add(time, bytes, peak);
    }

    /// Notes that a rank has finished a step.
    pub fn on_step_ended(&mut self, rank: u64) {
        let Some(account) = self.ranks.get_mut(&rank) else {
            return;
        };
        for series in account.series.values_mut() {
            series.on_step_ended();
        }
        for id in &account.limits {
            if let Some(limit) = self.limits.get_mut(id) {
                limit.series.on_step_ended();
            }
        }
    }

    /// Forgets a rank, and the limits that no other rank is under.
    pub fn forget(&mut self, rank: u64) {
        self.ranks.remove(&rank);
        self.limits
            .retain(|id, _| self.ranks.values().any(|account| account.limits.contains(id)));
    }

    /// Decides anew which memory grows. Returns each rank's growth that was not reported before.
    pub fn assess(&mut self, now: Time) -> Vec<(u64, MemoryGrowth)> {
        let trends = self.trends(now);
        let mut candidates = Vec::new();
        for (&(rank, kind), &trend) in &trends.of_ranks {
            let candidate = match kind {
                MemoryKind::Tensors | MemoryKind::Device => Some(self.on_device(rank, kind, trend, now)),
                _ => self.on_host(rank, kind, trend, &trends, now),
            };
            candidates.extend(candidate.map(|candidate| (rank, candidate)));
        }
        let mut new = self.report(candidates, now);
        let shared = self.unexplained(&trends, now);
        new.extend(self.report(shared, now));
        for account in self.ranks.values_mut() {
            account.reported.retain(|_, reported| reported.until > now);
        }
        new
    }

    /// A rank's newest readings, and its growth at the last assessment.
    pub fn memory_of(&self, rank: u64) -> RankMemory {
        let Some(account) = self.ranks.get(&rank) else {
            return RankMemory::default();
        };
        let limits = account.limits.iter().map(|id| &self.limits[id]);
        let tightest = limits.min_by_key(|limit| limit.total.saturating_sub(limit.used));
        let reported = account.reported.values();
        let mut growth: Vec<MemoryGrowth> = reported.map(|reported| reported.growth.clone()).collect();
        growth.sort_by_key(MemoryGrowth::urgency);
        RankMemory {
            host_limit_bytes: tightest.map(|limit| limit.total),
            host_used_bytes: tightest.map(|limit| limit.used),
            growth,
            ..account.newest.clone()
        }
    }

    fn trends(&self, now: Time) -> Trends {
        let mut of_ranks = BTreeMap::new();
        for (rank, account) in &self.ranks {
            for (kind, series) in &account.series {
                of_ranks.extend(trend::find(series, now).map(|trend| ((*rank, *kind), trend)));
            }
        }
        let of_limit = |(id, limit): (&LimitId, &Limit)| Some((id.clone(), trend::find(&limit.series, now)?));
        Trends {
            of_ranks,
            of_limits: self.limits.iter().filter_map(of_limit).collect(),
        }
    }

    fn on_device(&self, rank: u64, kind: MemoryKind, trend: Trend, now: Time) -> Candidate {
        let account = &self.ranks[&rank];
        let newest = &account.newest;
        let unused_cache = match kind {
            MemoryKind::Tensors => {
                let peak = account.series[&kind].peak_since(now - trend.duration / 2);
                newest
                    .reserved_bytes
                    .unwrap_or(0)
                    .saturating_sub(peak.unwrap_or(u64::MAX))
            }
            _ => 0,
        };
        let device = newest.device_total_bytes.zip(newest.device_used_bytes);
        Candidate {
            kind,
            trend,
            joint_rate: trend.bytes_per_second,
            outlook: device.map(|(total, used)| Outlook {
                limit: None,
                total,
                free: total.saturating_sub(used) + unused_cache,
                bytes_per_second: trend.bytes_per_second,
            }),
        }
    }

    /// Measures a trend against the limit that is reached first.
    fn on_host(
        &self,
        rank: u64,
        kind: MemoryKind,
        trend: Trend,
        trends: &Trends,
        now: Time,
    ) -> Option<Candidate> {
        let against = |id: &LimitId| {
            let rates = || {
                let trends = self
                    .ranks_under(id)
                    .filter_map(|rank| trends.of_ranks.get(&(rank, kind)));
                trends.map(|trend| trend.bytes_per_second)
            };
            if rates().any(|rate| trend.bytes_per_second < MIN_SHARE_OF_FASTEST * rate) {
                return None;
            }
            let joint_rate = rates().sum();
            // The limit's own rate also has the processes that are not monitored, and counts shared pages once.
            let measured = trends.of_limits.get(id).map(|trend| trend.bytes_per_second);
            let rate = measured.filter(|rate| *rate >= MIN_SHARE_OF_FASTEST * joint_rate);
            Some(Candidate {
                kind,
                trend,
                joint_rate,
                outlook: Some(self.outlook(id, rate.unwrap_or(joint_rate), trend, now)),
            })
        };
        let candidates = self.ranks[&rank].limits.iter().filter_map(against);
        candidates.min_by_key(|candidate| {
            candidate
                .outlook
                .as_ref()
                .map(|outlook| outlook.seconds_left() as u64)
        })
    }

    /// The growth under each limit for which no rank's own growth is reported.
    fn unexplained(&self, trends: &Trends, now: Time) -> Vec<(u64, Candidate)> {
        let is_explanation = |rank: u64| {
            let reported = &self.ranks[&rank].reported;
            reported.contains_key(&MemoryKind::Host) || reported.contains_key(&MemoryKind::Workers)
        };
        let mut candidates = Vec::new();
        for (id, &trend) in &trends.of_limits {
            if self.ranks_under(id).any(is_explanation) {
                continue;
            }
            for rank in self.ranks_under(id) {
                let candidate = Candidate {
                    kind: MemoryKind::Shared,
                    trend,
                    joint_rate: trend.bytes_per_second,
                    outlook: Some(self.outlook(id, trend.bytes_per_second, trend, now)),
                };
                candidates.push((rank, candidate));
            }
        }
        candidates
    }

    fn ranks_under(&self, id: &LimitId) -> impl Iterator<Item = u64> {
        let accounts = self
            .ranks
            .iter()
            .filter(|(_, account)| account.limits.contains(id));
        accounts.map(|(rank, _)| *rank)
    }

    fn outlook(&self, id: &LimitId, bytes_per_second: f64, trend: Trend, now: Time) -> Outlook {
        let limit = &self.limits[id];
        let peak = limit.series.peak_since(now - trend.duration / 2);
        Outlook {
            limit: Some(id.clone()),
            total: limit.total,
            free: limit.total.saturating_sub(peak.unwrap_or(limit.used)),
            bytes_per_second,
        }
    }

    /// Reports the candidates that matter, and renews those that are reported already. Returns the new ones.
    fn report(&mut self, candidates: Vec<(u64, Candidate)>, now: Time) -> Vec<(u64, MemoryGrowth)> {
        let mut new = Vec::new();
        for (rank, candidate) in candidates {
            let is_worth_reporting = candidate.matters() || (self.is_short_look && candidate.ends_job_soon());
            if !is_worth_reporting {
                continue;
            }
            let Some(account) = self.ranks.get_mut(&rank) else {
                continue;
            };
            let growth = wording::growth(&candidate);
            let reported = Reported {
                growth: growth.clone(),
                until: now + candidate.hold_time(),
            };
            if account.reported.insert(candidate.kind, reported).is_none() {
                new.push((rank, growth));
            }
        }
        new
    }
}
