//! Changes the durations of a job so that one suspect becomes typical.

use foldhash::HashMap;

use super::graph::{Durations, StepDurations};
use super::job::Replay;
use super::lanes::Composition;
use crate::analysis::statistics::{CountAndTime, median, scaled, share};
use crate::model::Time;

/// The limits for the factor on a piece that the target lacks.
const MIN_FACTOR: f64 = 0.01;
const MAX_FACTOR: f64 = 2.0;
/// The pieces of a lane may add up to this much more than the step of the target's median lane.
const MAX_ROUNDING_SHARE: f64 = 0.05;

/// The part of a lane's step that does not depend on other ranks.
#[derive(Clone, Copy, Default)]
pub(in crate::analysis) struct OwnWork {
    pub computing: Time,
    pub idle: Time,
}

impl OwnWork {
    pub fn total(self) -> Time {
        self.computing + self.idle
    }
}

/// How long some lanes take for their work.
pub(in crate::analysis) struct Profile {
    /// The pieces of each class.
    pub classes: HashMap<u32, CountAndTime>,
    /// The host's total work for those pieces.
    host_times: HashMap<u32, Time>,
    /// The kernels of each type, in all steps.
    types: HashMap<u32, CountAndTime>,
    /// The mean step of the median lane.
    pub work: OwnWork,
}

impl Profile {
    /// The mean time of a piece of this class.
    pub fn piece_time(&self, class: u32) -> Option<f64> {
        self.classes
            .get(&class)
            .map(|pieces| pieces.time as f64 / pieces.count as f64)
    }

    /// The time that these kernels would take. A type that the lanes lack takes none.
    fn estimated_time(&self, kernels: &Composition) -> f64 {
        let time = |&(type_index, count): &(u32, usize)| {
            let total = self.types.get(&type_index)?;
            Some(count as f64 * total.time as f64 / total.count as f64)
        };
        kernels.iter().filter_map(time).sum()
    }
}

impl Replay<'_> {
    pub fn all_steps(&self) -> Vec<usize> {
        (0..self.steps.len()).collect()
    }

    pub fn own_work(&self, durations: &Durations, lane: usize, step: usize) -> OwnWork {
        let pieces = &self.steps[step].lanes[lane].pieces;
        OwnWork {
            computing: durations[step].computing[pieces.clone()].iter().sum(),
            idle: durations[step].idle[pieces.clone()].iter().sum(),
        }
    }

    /// A lane's own work in the mean of some steps.
    pub fn mean_own_work(&self, durations: &Durations, lane: usize, steps: &[usize]) -> OwnWork {
        let mut mean = OwnWork::default();
        for &step in steps {
            let work = self.own_work(durations, lane, step);
            mean.computing += work.computing / steps.len() as Time;
            mean.idle += work.idle / steps.len() as Time;
        }
        mean
    }

    pub fn profile(&self, durations: &Durations, lanes: &[usize], steps: &[usize]) -> Profile {
        let mut classes: HashMap<u32, CountAndTime> = HashMap::default();
        let mut host_times: HashMap<u32, Time> = HashMap::default();
        for &step in steps {
            let graph = &self.steps[step];
            for piece in lanes.iter().flat_map(|&lane| graph.lanes[lane].pieces.clone()) {
                classes
                    .entry(graph.pieces[piece].class)
                    .or_default()
                    .add_one(durations[step].computing[piece]);
                *host_times.entry(graph.pieces[piece].class).or_default() += durations[step].host[piece];
            }
        }
        let works: Vec<OwnWork> = lanes
            .iter()
            .map(|&lane| self.mean_own_work(durations, lane, steps))
            .collect();
        let work = OwnWork {
            computing: median(works.iter().map(|work| work.computing)).unwrap_or(0),
            idle: median(works.iter().map(|work| work.idle)).unwrap_or(0),
        };
        let mut types: HashMap<u32, CountAndTime> = HashMap::default();
        for (&type_index, &total) in lanes.iter().flat_map(|&lane| &self.kernel_totals[lane]) {
            types.entry(type_index).or_default().add(total);
        }
        Profile {
            classes,
            host_times,
            types,
            work,
        }
    }

    /// Gives a lane the speed of `target` in some steps. Its variation from piece to piece and step to step stays.
    pub fn make_like(&self, durations: &mut Durations, lane: usize, target: &Profile, steps: &[usize]) {
        let own_idle = self.mean_own_work(durations, lane, steps).idle;
        self.compute_like(durations, lane, target, steps);
        for &step in steps {
            let idle = self.own_work(durations, lane, step).idle;
            let target_idle = match own_idle {
                0 => target.work.idle,
                _ => scaled(idle, share(target.work.idle, own_idle)),
            };
            self.set_idle(&mut durations[step], lane, step, target_idle);
            for piece in self.steps[step].lanes[lane].pieces.clone() {
                let class = self.steps[step].pieces[piece].class;
                if let Some((total, pieces)) = target.host_times.get(&class).zip(target.classes.get(&class)) {
                    durations[step].host[piece] = total / pieces.count as Time;
                }
            }
        }
    }

    /// The same for its computing alone.
    pub fn compute_like(&self, durations: &mut Durations, lane: usize, target: &Profile, steps: &[usize]) {
        let own = self.profile(durations, &[lane], steps);
        let target_total = target.work.computing as f64 * steps.len() as f64;
        let mut factors: HashMap<u32, f64> = HashMap::default();
        let mut estimates: HashMap<u32, f64> = HashMap::default();
        let mut target_rest = target_total;
        let mut estimated_rest = 0.0;
        for (&class, pieces) in own.classes.iter().filter(|(_, pieces)| pieces.time > 0) {
            if let Some(time) = target.piece_time(class) {
                factors.insert(class, time * pieces.count as f64 / pieces.time as f64);
                target_rest -= time * pieces.count as f64;
            } else {
                let kernels = &self.compositions[class as usize];
                let factor =
                    (target.estimated_time(kernels) / own.estimated_time(kernels).max(1.0)).max(MIN_FACTOR);
                estimates.insert(class, factor);
                estimated_rest += factor * pieces.time as f64;
            }
        }
        // The pieces that the target lacks share the rest of its time. If there is no rest, the lane has more pieces.
        let has_more_pieces = target_rest < -MAX_ROUNDING_SHARE * target_total;
        let rest_factor = target_rest.max(0.0) / estimated_rest.max(1.0);
        factors.extend(
            estimates
                .into_iter()
                .map(|(class, factor)| (class, (factor * rest_factor).min(MAX_FACTOR))),
        );
        let whole_factor = share(target.work.computing, own.work.computing);
        for &step in steps {
            let graph = &self.steps[step];
            for piece in graph.lanes[lane].pieces.clone() {
                let by_class = factors
                    .get(&graph.pieces[piece].class)
                    .filter(|_| !has_more_pieces);
                let time = &mut durations[step].computing[piece];
                *time = scaled(*time, by_class.copied().unwrap_or(whole_factor));
            }
        }
    }

    /// Multiplies a lane's computing in all steps.
    pub fn scale_computing(&self, durations: &mut Durations, lane: usize, factor: f64) {
        for (graph, durations) in self.steps.iter().zip(durations) {
            for time in &mut durations.computing[graph.lanes[lane].pieces.clone()] {
                *time = scaled(*time, factor);
            }
        }
    }

    /// Changes the host's work as if a lane had `factor` times as many kernels. Its pauses stay as they are.
    pub fn scale_launches(&self, durations: &mut Durations, lane: usize, factor: f64) {
        for (graph, durations) in self.steps.iter().zip(durations) {
            let lane = &graph.lanes[lane];
            for piece in lane.pieces.clone() {
                let kernels = &self.compositions[graph.pieces[piece].class as usize];
                let kernel_count: usize = kernels.iter().map(|&(_, count)| count).sum();
                let launching = lane
                    .launch_pace
                    .saturating_mul(kernel_count as Time)
                    .min(durations.host[piece]);
                durations.host[piece] += scaled(launching, factor - 1.0);
            }
        }
    }

    /// Removes the pauses of a lane's host in one step, also those during which its device was busy or waited.
    pub fn remove_host_pauses(
        &self,
        durations: &mut StepDurations,
        lane: usize,
        step: usize,
        min_pause: Time,
    ) {
        let graph = &self.steps[step];
        for piece in graph.lanes[lane].pieces.clone() {
            let usual = self.usual_host_times[&(self.group_of_lane[lane], graph.pieces[piece].class)];
            if durations.host[piece] > usual + usual / 2 + min_pause {
                durations.host[piece] = usual;
            }
        }
    }

    /// Changes a lane's idle time in one step to `target`. Time is taken from the longest gaps, and added evenly.
    pub fn set_idle(&self, durations: &mut StepDurations, lane: usize, step: usize, target: Time) {
        let pieces = &self.steps[step].lanes[lane].pieces;
        let gaps = &mut durations.idle[pieces.clone()];
        let total: Time = gaps.iter().sum();
        if target >= total {
            let computing = &durations.computing[pieces.clone()];
            let all_computing = computing.iter().sum();
            for (gap, &time) in gaps.iter_mut().zip(computing) {
                *gap += scaled(target - total, share(time, all_computing));
            }
            return;
        }
        let mut rising = gaps.to_vec();
        rising.sort_unstable();
        let mut left = target.max(0);
        let mut limit = 0;
        for (index, &gap) in rising.iter().enumerate() {
            limit = left / (rising.len() - index) as Time;
            if gap > limit {
                break;
            }
            left -= gap;
        }
        for (piece, gap) in pieces.clone().zip(gaps) {
            let removed = (*gap - limit).max(0);
            *gap -= removed;
            // The host saves that time too, but only as far as it did more than its peers.
            let usual =
                self.usual_host_times[&(self.group_of_lane[lane], self.steps[step].pieces[piece].class)];
            let host = &mut durations.host[piece];
            *host = (*host - removed).max(usual).min(*host);
        }
    }
}
