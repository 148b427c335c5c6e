//! Spreads the computing of each step evenly over the peers, and over their micro-batches.

use foldhash::HashMap;

use super::graph::Durations;
use super::job::Replay;
use crate::analysis::statistics::scaled;

/// The pieces of a class get one time if their positions differ by no more than this many times what chance would give.
const MAX_VARIANCE_RATIO: f64 = 2.5;

/// A class, and how many pieces of it came earlier in the lane's step.
type Position = (u32, u32);

/// The shares that some pieces have of their step's computing.
#[derive(Clone, Copy, Default)]
struct Shares {
    count: f64,
    sum: f64,
    squares: f64,
}

/// How the pieces of one class vary.
#[derive(Default)]
struct ClassShares {
    all: Shares,
    position_count: f64,
    /// The sum of the squared distances of the pieces from their positions' means.
    within_positions: f64,
}

impl Shares {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    fn mean(&self) -> f64 {
        self.sum / self.count
    }

    fn squared_distances(&self) -> f64 {
        (self.squares - self.sum * self.mean()).max(0.0)
    }
}

impl ClassShares {
    /// Whether the positions are the same work, as micro-batches are, and not just the same types of kernel.
    fn is_one_kind_of_work(&self) -> bool {
        let between = (self.all.squared_distances() - self.within_positions) / (self.position_count - 1.0);
        let within = self.within_positions / (self.all.count - self.position_count);
        between <= MAX_VARIANCE_RATIO * within
    }
}

impl Replay<'_> {
    /// The durations with which all peers compute equally long in each step. The total of each step stays.
    pub fn with_even_computing(&self, durations: &Durations) -> Durations {
        let mut even = durations.clone();
        for lanes in &self.peer_groups {
            let mean_computing = |step| {
                let total: f64 = lanes
                    .iter()
                    .map(|&lane| self.own_work(durations, lane, step).computing as f64)
                    .sum();
                (total / lanes.len() as f64).max(1.0)
            };
            let step_means: Vec<f64> = (0..self.steps.len()).map(mean_computing).collect();
            let typical_shares = self.typical_shares(durations, lanes, &step_means);
            for (step, &mean) in step_means.iter().enumerate() {
                for &lane in lanes {
                    let times = &mut even[step].computing[self.steps[step].lanes[lane].pieces.clone()];
                    for (time, position) in times.iter_mut().zip(self.positions(lane, step)) {
                        *time = typical_shares
                            .get(&position)
                            .map_or(*time, |share| (share * mean) as i64);
                    }
                    let total: i64 = times.iter().sum();
                    for time in times {
                        *time = scaled(*time, mean / total.max(1) as f64);
                    }
                }
            }
        }
        self.even_out_sizes(&mut even);
        self.even_out_fused_kernels(&mut even);
        even
    }

    /// The position of each of a lane's pieces.
    fn positions(&self, lane: usize, step: usize) -> impl Iterator<Item = Position> {
        let graph = &self.steps[step];
        let mut counts: HashMap<u32, u32> = HashMap::default();
        graph.pieces[graph.lanes[lane].pieces.clone()]
            .iter()
            .map(move |piece| {
                let count = counts.entry(piece.class).or_default();
                *count += 1;
                (piece.class, *count - 1)
            })
    }

    /// For each position, its usual share of the step's computing.
    fn typical_shares(
        &self,
        durations: &Durations,
        lanes: &[usize],
        step_means: &[f64],
    ) -> HashMap<Position, f64> {
        let mut by_position: HashMap<Position, Shares> = HashMap::default();
        for (step, &mean) in step_means.iter().enumerate() {
            for &lane in lanes {
                let times = &durations[step].computing[self.steps[step].lanes[lane].pieces.clone()];
                for (&time, position) in times.iter().zip(self.positions(lane, step)) {
                    let share = time as f64 / mean;
                    by_position.entry(position).or_default().add(Shares {
                        count: 1.0,
                        sum: share,
                        squares: share * share,
                    });
                }
            }
        }
        let mut by_class: HashMap<u32, ClassShares> = HashMap::default();
        for (&(class, _), shares) in &by_position {
            let of_class = by_class.entry(class).or_default();
            of_class.all.add(*shares);
            of_class.position_count += 1.0;
            of_class.within_positions += shares.squared_distances();
        }
        let typical = |(position, shares): (Position, Shares)| {
            let of_class = &by_class[&position.0];
            let like = if of_class.is_one_kind_of_work() {
                of_class.all
            } else {
                shares
            };
            (position, like.mean())
        };
        by_position.into_iter().map(typical).collect()
    }
}
