//! Draws a whole case from a seed: a job, its fault, its true cost, and the ranks that are captured.

use std::collections::BTreeSet;

use crate::conditions::Conditions;
use crate::fault::Fault;
use crate::job::{Job, Noise};
use crate::layout::{Role, host_of};
use crate::planter::{Planted, Planter};
use crate::random::Random;
use crate::run::Run;

/// The seeds below this give small jobs, for the quick test.
pub const SMALL_SEEDS: u64 = 60;
/// A fault costs at least this share of the step. The product's threshold is 5%.
pub const MIN_COST_SHARE: f64 = 0.08;
/// A job is not healthy if its noise and its loss together cost more than this share of the step.
const MAX_NATURAL_SHARE: f64 = 0.045;

/// How often each fault is drawn. `None` is a healthy job.
const WEIGHTS: [(Option<Fault>, usize); 16] = [
    (None, 25),
    (Some(Fault::OneDevice), 8),
    (Some(Fault::SeveralDevices), 5),
    (Some(Fault::MostDevices), 4),
    (Some(Fault::DevicesOfHost), 4),
    (Some(Fault::LaunchesOfHost), 4),
    (Some(Fault::DataLoader), 5),
    (Some(Fault::StallingHost), 5),
    (Some(Fault::ExtraLayers), 7),
    (Some(Fault::HeavyLoss), 5),
    (Some(Fault::UnevenSequences), 7),
    (Some(Fault::RoamingCollections), 6),
    (Some(Fault::OverloadedExpert), 5),
    (Some(Fault::OneCollective), 4),
    (Some(Fault::OneCommunicator), 3),
    (Some(Fault::PipelineLink), 3),
];

/// A job that has run, with the truth about it.
pub struct Case {
    pub job: Job,
    pub run: Run,
    pub fault: Option<Fault>,
    /// The captured ranks that the fault is in.
    pub culprits: BTreeSet<usize>,
    /// By how much the mean step is longer than without the fault.
    pub cost: f64,
    /// The job is healthy, but all its hosts launch more slowly than its devices work.
    pub is_host_bound: bool,
    pub captured: BTreeSet<usize>,
}

impl Case {
    /// Jobs are drawn until one can have the seed's fault. Only the simulation's own figures decide that.
    pub fn of_seed(seed: u64) -> Self {
        let mut random = Random::new(seed).fork();
        let faults = WEIGHTS.iter().flat_map(|&(fault, weight)| vec![fault; weight]);
        let fault = random.try_pick(faults).flatten();
        loop {
            let job = draw_job(seed < SMALL_SEEDS, &mut random);
            let case = match fault {
                Some(fault) => Self::faulty(job, fault, &mut random),
                None => Self::healthy(job, &mut random),
            };
            if let Some(mut case) = case {
                if random.chance(0.2) {
                    case.capture_some(&mut random);
                }
                return case;
            }
        }
    }

    pub fn is_whole(&self) -> bool {
        self.captured.len() == self.job.layout.world()
    }

    fn healthy(mut job: Job, random: &mut Random) -> Option<Self> {
        // Stages launch different numbers of kernels, so a host-bound pipeline is really uneven.
        let is_host_bound = random.chance(0.2) && job.layout.pipeline == 1;
        if is_host_bound {
            job.machine.launch_time = job.model.layer_time * random.uniform(0.25..0.4);
        }
        let run = sound_run(&mut job)?;
        Some(Self {
            captured: (0..job.layout.world()).collect(),
            job,
            run,
            fault: None,
            culprits: BTreeSet::new(),
            cost: 0.0,
            is_host_bound,
        })
    }

    fn faulty(mut job: Job, fault: Fault, random: &mut Random) -> Option<Self> {
        let mut strength = random.uniform(0.13..0.5);
        let choices = random.fork();
        let plant = |job: &Job, step_time, strength| {
            let planter = Planter {
                job,
                step_time,
                strength,
                random: choices,
            };
            planter.plant(fault)
        };
        // Most jobs that cannot have the fault are known before any run.
        plant(&job, 0.0, strength)?;
        let sound_steps = sound_run(&mut job)?.step_times();
        let sound_step = sound_steps.iter().sum::<f64>() / job.steps as f64;
        for _ in 0..6 {
            let Planted {
                with,
                without,
                culprits,
            } = plant(&job, sound_step, strength)?;
            let run = Run::of(&job, &with);
            let fixed_steps = if without == Conditions::default() {
                sound_steps.clone()
            } else {
                Run::of(&job, &without).step_times()
            };
            let steps = run.step_times();
            let costs: Vec<f64> = steps
                .iter()
                .zip(fixed_steps)
                .map(|(step, fixed)| step - fixed)
                .collect();
            let cost = costs.iter().sum::<f64>() / job.steps as f64;
            let share = cost / run.mean_step();
            // A slow host whose launches stay ahead, as they may in a bubble, leaves no trace on its device.
            let is_hidden = |&rank: &usize| run.wait_for_launches(rank) < MIN_COST_SHARE * run.mean_step();
            let shows_everywhere = !with.launch_times.keys().any(is_hidden);
            if share >= MIN_COST_SHARE && is_spread_over_steps(&costs, cost) && shows_everywhere {
                return Some(Self {
                    captured: (0..job.layout.world()).collect(),
                    job,
                    run,
                    fault: Some(fault),
                    culprits,
                    cost,
                    is_host_bound: false,
                });
            }
            strength *= (1.3 * MIN_COST_SHARE / share.max(0.01)).clamp(1.3, 2.0);
        }
        None
    }

    /// Keeps only some ranks, as a user would choose them, and adds those without which nobody could find the fault.
    fn capture_some(&mut self, random: &mut Random) {
        let layout = self.job.layout;
        let world = layout.world();
        let any_rank = random.below(world);
        let mut captured: BTreeSet<usize> = match random.below(4) {
            0 => (0..world)
                .filter(|&rank| host_of(rank) == host_of(any_rank))
                .collect(),
            1 => layout
                .ranks_where(|place| place.tensor == 0)
                .into_iter()
                .collect(),
            2 => {
                let replica = layout.place(any_rank).replica;
                layout
                    .ranks_where(|place| place.replica == replica)
                    .into_iter()
                    .collect()
            }
            _ => {
                let count = random.among(2..=world / 2);
                random.sample(0..world, count).into_iter().collect()
            }
        };
        match self.fault {
            None => captured.extend(self.sound_peer(any_rank, random).into_iter().chain([any_rank])),
            // A wait for a rank that was not captured looks like a slow transfer. With most devices slow, the few
            // ranks that could be left out make no other case.
            Some(
                Fault::OneCollective | Fault::OneCommunicator | Fault::PipelineLink | Fault::MostDevices,
            ) => return,
            // Even stages are known only from all of them.
            Some(Fault::ExtraLayers | Fault::HeavyLoss) => {
                captured.extend(self.job.communicators.members(Role::Pipeline, any_rank));
            }
            // Every replica takes its turn, so each must be seen.
            Some(Fault::UnevenSequences) => {
                captured.extend(layout.ranks_where(|place| place.tensor == 0 && place.context == 0));
            }
            Some(_) => {
                for &culprit in &self.culprits {
                    let Some(peer) = self.sound_peer(culprit, random) else {
                        return;
                    };
                    captured.extend([culprit, peer]);
                }
            }
        }
        self.culprits.retain(|rank| captured.contains(rank));
        self.captured = captured;
    }

    /// Another rank without the fault that does the same work, and shares a group with this one.
    fn sound_peer(&self, rank: usize, random: &mut Random) -> Option<usize> {
        let roles = [Role::Tensor, Role::Data, Role::Expert];
        let members = roles
            .iter()
            .flat_map(|&role| self.job.communicators.members(role, rank));
        random.try_pick(
            members
                .copied()
                .filter(|&peer| peer != rank && !self.culprits.contains(&peer)),
        )
    }
}

fn draw_job(is_small: bool, random: &mut Random) -> Job {
    if is_small {
        return Job::draw(random.pick(&[8, 8, 8, 16, 16, 24, 32]), 30_000, random);
    }
    let world = match random.below(100) {
        0..25 => 8,
        25..55 => 16,
        55..80 => random.pick(&[24, 32, 32]),
        80..92 => random.pick(&[48, 64, 64]),
        92..97 => random.pick(&[96, 128, 128]),
        _ => 256,
    };
    Job::draw(world, 40_000 + 1_200 * world, random)
}

/// Runs a job without a fault. Returns `None` if it is not healthy even so.
fn sound_run(job: &mut Job) -> Option<Run> {
    let run = Run::of(job, &Conditions::default());
    let noise = std::mem::take(&mut job.machine.noise);
    let loss_share = std::mem::take(&mut job.model.loss_share);
    let steps = std::mem::replace(&mut job.steps, 1);
    job.machine.noise = Noise {
        end_spread: noise.end_spread,
        ..Noise::default()
    };
    let ideal_step = Run::of(job, &Conditions::default()).mean_step();
    job.machine.noise = noise;
    job.model.loss_share = loss_share;
    job.steps = steps;
    (1.0 - ideal_step / run.mean_step() <= MAX_NATURAL_SHARE).then_some(run)
}

/// A fault that shows in only one or two of the steps would rightly be called a slow step.
fn is_spread_over_steps(costs: &[f64], mean_cost: f64) -> bool {
    let costly_count = costs.iter().filter(|&&cost| cost > mean_cost / 3.0).count();
    4 * costly_count >= 3 * costs.len()
}
