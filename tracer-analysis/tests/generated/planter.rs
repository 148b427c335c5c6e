//! Plants a fault in a job.
//!
//! Nothing is planted that nobody could tell from the capture. Each function says what it leaves out for that reason.

use std::collections::BTreeSet;

use crate::conditions::{Activity, Batch, Conditions, SlowTransfers, Stall};
use crate::fault::Fault;
use crate::job::{Job, TensorStyle};
use crate::layout::{RANKS_PER_HOST, Role, host_of, spans_hosts};
use crate::random::Random;
use crate::trainer::loads_data;

/// A fault in one job.
#[derive(Default)]
pub struct Planted {
    pub with: Conditions,
    /// The job without the fault, or with the same work spread evenly.
    pub without: Conditions,
    /// The ranks that the finding is about.
    pub culprits: BTreeSet<usize>,
}

/// Plants faults in one job. Its methods return `None` if the job cannot have the fault, or not so strongly.
pub struct Planter<'a> {
    pub job: &'a Job,
    /// The mean step without a fault.
    pub step_time: f64,
    /// Roughly the share by which the fault should lengthen a step.
    pub strength: f64,
    pub random: Random,
}

impl Planter<'_> {
    pub fn plant(mut self, fault: Fault) -> Option<Planted> {
        let world = self.job.layout.world();
        match fault {
            Fault::OneDevice => self.some_slow_devices(1),
            Fault::SeveralDevices => {
                let count = self.random.among(2..=(world / 4 + 1).min(6));
                self.some_slow_devices(count)
            }
            // A quarter stays sound, since a job in which all devices are equally slow looks healthy.
            Fault::MostDevices => {
                let count = self.random.among(world / 2 + 1..=world * 3 / 4);
                self.some_slow_devices(count)
            }
            Fault::DevicesOfHost => {
                let ranks = self.one_host()?;
                self.slow_devices(ranks)
            }
            Fault::LaunchesOfHost => self.slow_launches(),
            Fault::DataLoader => self.slow_loader(),
            Fault::StallingHost => self.stalling_host(),
            Fault::ExtraLayers => self.extra_layers(),
            Fault::HeavyLoss => self.heavy_loss(),
            Fault::UnevenSequences => self.uneven_sequences(),
            Fault::RoamingCollections => self.roaming_collections(),
            Fault::OverloadedExpert => self.overloaded_expert(),
            Fault::OneCollective => self.slow_collective(),
            Fault::OneCommunicator => self.slow_communicator(),
            Fault::PipelineLink => self.slow_pipeline_link(),
        }
    }

    fn some_slow_devices(&mut self, count: usize) -> Option<Planted> {
        let ranks = self.random.sample(0..self.job.layout.world(), count);
        self.slow_devices(ranks)
    }

    /// The devices are about equally slow. One that a much slower one hides would hold nobody up.
    fn slow_devices(&mut self, ranks: Vec<usize>) -> Option<Planted> {
        let mut planted = Planted::blaming(ranks);
        for &rank in &planted.culprits {
            let factor = 1.0 + self.strength * self.random.uniform(1.1..1.3);
            planted.with.device_factors.insert(rank, factor);
        }
        (self.strength < 2.0).then_some(planted)
    }

    /// The only host of a job has nothing to be compared with.
    fn one_host(&mut self) -> Option<Vec<usize>> {
        let host_count = host_of(self.job.layout.world());
        let first = self.random.below(host_count) * RANKS_PER_HOST;
        (host_count > 1).then(|| (first..first + RANKS_PER_HOST).collect())
    }

    fn slow_launches(&mut self) -> Option<Planted> {
        let mut planted = Planted::blaming(self.one_host()?);
        let time = self.step_time / self.job.launches_per_step() as f64 * (0.6 + self.strength);
        planted.with.launch_times = planted.culprits.iter().map(|&rank| (rank, time)).collect();
        Some(planted)
    }

    fn slow_loader(&mut self) -> Option<Planted> {
        let job = self.job;
        let rank = self
            .random
            .pick(&job.layout.ranks_where(|place| loads_data(job, place)));
        if self.random.chance(0.5) {
            let time = self.strength * self.step_time * 2.0 / job.model.micro_batches as f64;
            return Some(Planted::stalling(rank, None, Activity::Loading, time));
        }
        let first_fetch = match job.layout.place(rank).stage {
            0 => 0,
            _ => (job.model.chunks - 1) * job.layout.pipeline,
        };
        let time = self.strength * self.step_time;
        Some(Planted::stalling(
            rank,
            Some(first_fetch),
            Activity::Loading,
            time,
        ))
    }

    fn stalling_host(&mut self) -> Option<Planted> {
        let rank = self.random.below(self.job.layout.world());
        let pass = self.any_forward_pass();
        let time = self.strength * self.step_time;
        Some(Planted::stalling(rank, Some(pass), Activity::Unrecorded, time))
    }

    fn any_forward_pass(&mut self) -> usize {
        self.random
            .below(self.job.model.micro_batches * self.job.model.chunks)
    }

    /// No rank collects twice.
    fn roaming_collections(&mut self) -> Option<Planted> {
        let world = self.job.layout.world();
        let steps = self.job.steps;
        let per_step = self.random.among(1..=(world / steps).min(3));
        let ranks = self.random.sample(0..world, per_step * steps);
        let mut planted = Planted::blaming(ranks.clone());
        for (index, rank) in ranks.into_iter().enumerate() {
            planted.with.stalls.push(Stall {
                rank,
                step: Some(1 + index % steps),
                pass: Some(self.any_forward_pass()),
                activity: Activity::Collecting,
                time: self.strength * self.step_time * self.random.uniform(0.8..1.2),
            });
        }
        Some(planted)
    }

    fn heavy_stage(&self, stage: usize) -> Option<Planted> {
        let layout = &self.job.layout;
        let can_be_uneven = layout.pipeline > 1 && !self.job.model.loss_replaces_layer && self.strength < 2.0;
        can_be_uneven.then(|| Planted::blaming(layout.ranks_where(|place| place.stage == stage)))
    }

    fn extra_layers(&mut self) -> Option<Planted> {
        let stages = self.job.layout.pipeline;
        let stage = self.random.below(stages);
        let layers = self.job.model.layers;
        let extra = (1.5 * self.strength * layers as f64).ceil();
        let mut planted = self.heavy_stage(stage)?;
        planted.with.extra_layers.insert(stage, extra as usize);
        planted.without.extra_computing = extra / (layers * stages) as f64;
        planted.without.extra_traffic = planted.without.extra_computing;
        Some(planted)
    }

    fn heavy_loss(&mut self) -> Option<Planted> {
        let stages = self.job.layout.pipeline;
        let share_of_stage = 1.5 * self.strength;
        let mut planted = self.heavy_stage(stages - 1)?;
        planted.with.extra_loss = share_of_stage * (self.job.model.layers * self.job.model.chunks) as f64;
        planted.without.extra_computing = share_of_stage / stages as f64;
        Some(planted)
    }

    /// Packed micro-batches have equal shapes, and differ only in attention. Others differ in all their work.
    ///
    /// A replica that happens to have the most work in nearly all steps is a slow rank as well, so that is left out.
    fn uneven_sequences(&mut self) -> Option<Planted> {
        let job = self.job;
        let is_packed = self.random.chance(0.4);
        let deviation = if is_packed {
            2.0 * self.strength
        } else {
            self.strength
        };
        let mut planted = Planted::blaming(0..job.layout.world());
        let mut turns = vec![0; job.layout.data];
        for step in 0..=job.steps {
            let mut draw = |_| {
                let length = (deviation * self.random.normal()).exp().clamp(0.125, 6.0);
                let length = (length * 32.0).round() / 32.0;
                Batch {
                    tokens: if is_packed { 1.0 } else { length },
                    attention: if is_packed { length } else { length * length },
                }
            };
            let replicas: Vec<Vec<Batch>> = (0..job.layout.data)
                .map(|_| (0..job.model.micro_batches).map(&mut draw).collect())
                .collect();
            let attention_of = |&replica: &usize| mean_batch(&replicas[replica]).attention;
            let busiest = (0..job.layout.data).max_by(|a, b| attention_of(a).total_cmp(&attention_of(b)))?;
            turns[busiest] += usize::from(step > 0);
            let even = vec![mean_batch(&replicas.concat()); job.model.micro_batches];
            planted.without.batches.push(vec![even; job.layout.data]);
            planted.with.batches.push(replicas);
        }
        let moves = turns.iter().all(|&count| 3 * count <= 2 * job.steps);
        (moves && deviation < 1.3).then_some(planted)
    }

    /// Every copy of the expert is overloaded, in one stage or in all. Its group's other ranks get fewer tokens.
    fn overloaded_expert(&mut self) -> Option<Planted> {
        let layout = &self.job.layout;
        let expert = self.random.below(layout.expert);
        let only_stage = Some(self.random.below(layout.pipeline)).filter(|_| self.random.chance(0.5));
        let load = 1.0 + 2.5 * self.strength;
        if load > 0.95 * layout.expert as f64 {
            return None;
        }
        let other_load = (layout.expert as f64 - load) / (layout.expert - 1) as f64;
        let mut planted = Planted::default();
        for rank in layout.ranks_where(|place| only_stage.is_none_or(|stage| stage == place.stage)) {
            let is_overloaded = layout.place(rank).expert == expert;
            planted
                .with
                .expert_loads
                .insert(rank, if is_overloaded { load } else { other_load });
            planted.culprits.extend(is_overloaded.then_some(rank));
        }
        Some(planted)
    }

    /// A communicator with one of these roles. Traffic inside kernels is left out, as no collective shows it.
    fn visible_communicator(&mut self, roles: &[Role]) -> Option<usize> {
        let style = self.job.habits.tensor_style;
        let shows_tensor = matches!(style, TensorStyle::AllReduce | TensorStyle::SequenceParallel);
        let role = self.random.pick(roles);
        let rank = self.random.below(self.job.layout.world());
        let id = self.job.communicators.id(role, rank);
        id.filter(|_| role != Role::Tensor || shows_tensor)
    }

    /// It needs sizes and like collectives on its communicator, or else it could simply be a large one.
    fn slow_collective(&mut self) -> Option<Planted> {
        let job = self.job;
        let communicator =
            self.visible_communicator(&[Role::Tensor, Role::Tensor, Role::Expert, Role::Data])?;
        let group = &job.communicators.all[communicator];
        let layers = job.model.layers * job.model.chunks;
        let like_count = match group.role {
            Role::Data if job.habits.overlaps_gradients => layers,
            Role::Data => 1,
            _ => 2 * job.model.micro_batches * layers,
        };
        let mut planted = Planted::blaming(group.members.iter().copied());
        planted.with.slow_transfers = Some(SlowTransfers::Collective {
            communicator,
            index: self.random.below(like_count),
            extra_time: self.strength * self.step_time,
        });
        // The broadcast of a batch may have that index, and a step may have only one.
        let may_be_alone =
            group.role == Role::Tensor && job.habits.broadcasts_data && job.model.micro_batches < 3;
        (job.recording.has_sizes && like_count >= 3 && !may_be_alone).then_some(planted)
    }

    /// It needs another communicator with the same role, on the same kind of link, to be compared with.
    fn slow_communicator(&mut self) -> Option<Planted> {
        let communicator = self.visible_communicator(&[Role::Tensor, Role::Expert, Role::Data])?;
        let all = &self.job.communicators.all;
        let group = &all[communicator];
        let like = all.iter().filter(|other| {
            other.role == group.role && spans_hosts(&other.members) == spans_hosts(&group.members)
        });
        let mut planted = Planted::blaming(group.members.iter().copied());
        let factor = self.link_factor()?;
        planted.with.slow_transfers = Some(SlowTransfers::Communicator { communicator, factor });
        (like.count() > 1).then_some(planted)
    }

    /// It needs another link of the same kind, within a host or between hosts, to be compared with.
    fn slow_pipeline_link(&mut self) -> Option<Planted> {
        let all = self.job.communicators.all.iter();
        let pipelines = all.filter(|group| group.role == Role::Pipeline);
        let links: Vec<[usize; 2]> = pipelines
            .flat_map(|group| group.members.array_windows().copied())
            .collect();
        let ends = *self.random.try_pick(&links)?;
        let like = links
            .iter()
            .filter(|link| spans_hosts(*link) == spans_hosts(&ends));
        let mut planted = Planted::blaming(ends);
        let factor = self.link_factor()?;
        planted.with.slow_transfers = Some(SlowTransfers::Link { ends, factor });
        (like.count() > 1).then_some(planted)
    }

    fn link_factor(&self) -> Option<f64> {
        Some(1.5 + 10.0 * self.strength).filter(|&factor| factor < 100.0)
    }
}

impl Planted {
    fn blaming(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self {
            culprits: ranks.into_iter().collect(),
            ..Self::default()
        }
    }

    /// One rank's host stalls in every step.
    fn stalling(rank: usize, pass: Option<usize>, activity: Activity, time: f64) -> Self {
        let mut planted = Self::blaming([rank]);
        planted.with.stalls.push(Stall {
            rank,
            step: None,
            pass,
            activity,
            time,
        });
        planted
    }
}

fn mean_batch(batches: &[Batch]) -> Batch {
    let count = batches.len() as f64;
    Batch {
        tokens: batches.iter().map(|batch| batch.tokens).sum::<f64>() / count,
        attention: batches.iter().map(|batch| batch.attention).sum::<f64>() / count,
    }
}
