//! Decides which of the plan's probes are in the job at each moment of a capture.
//!
//! At the attach, only the probes that count steps go in. Arming adds those that record, and the calibration
//! probes. Probes come out early when calibration ends, or when they cost more than the budget. A probe that
//! cannot be placed gives a notice, and the capture goes on. Where BPF cannot be used, nothing here has any
//! effect.

use std::collections::BTreeSet;

use anyhow::Result;
use log::info;
use tracer_analysis::model::event::{Event, ProbeRole};
use tracer_analysis::model::{ActivityKind, Category, Diagnostic, Notice, NoticeKind, Overhead, Time};

use super::assemble::Assembler;
use super::budget::{MEASURING_INTERVAL, OverBudget, ProbeCost};
use super::calibration::{Calibration, CalibrationCost};
use super::context::CaptureContext;
use super::notices;
use super::options::CaptureOptions;
use crate::os::Clock;
use crate::plan::{Plan, Probe, SiteKind};
use crate::sources::probes::Probes;

/// A capture's BPF probes on host functions, with the plan that they come from.
pub struct HostProbes {
    plan: Plan,
    /// `None` where BPF cannot be used.
    probes: Option<Probes>,
    pub calibration: Calibration,
    /// The share of a thread's time above which a probe is dropped.
    budget: f64,
    monitored_kinds: Option<BTreeSet<ActivityKind>>,
}

impl HostProbes {
    pub fn new(plan: Plan, probes: Option<Probes>, options: &CaptureOptions) -> Self {
        Self {
            plan,
            probes,
            calibration: Calibration::Off,
            budget: options.overhead_budget.unwrap_or(f64::INFINITY),
            monitored_kinds: options.monitored_kinds.clone(),
        }
    }

    /// Whether BPF can be used.
    pub fn are_available(&self) -> bool {
        self.probes.is_some()
    }

    /// Places the probes that count steps, and switches reporting on.
    pub fn start_counting_steps(&mut self, notices: &mut Vec<Notice>) -> Result<()> {
        let Some(probes) = &mut self.probes else {
            return Ok(());
        };
        let refused = probes.attach(&self.plan, |probe, site| {
            site == SiteKind::Entry && self.plan.counts_steps(probe)
        })?;
        notices.extend(notices::refused_probes(&refused));
        probes.switch_on()?;
        Ok(())
    }

    /// Places the probe through which the runtime announces tasks, for pairing by order.
    pub fn attach_task_probe(&mut self, context: &mut CaptureContext) {
        self.attach(context, |_, probe| probe.role == ProbeRole::Task);
    }

    /// Places the probes that record the window. Which those are depends on whether MSPTI runs.
    pub fn arm(&mut self, context: &mut CaptureContext, has_mspti: bool) {
        match self.monitored_kinds.clone() {
            Some(kinds) => self.attach(context, |plan, probe| {
                monitor_needs(&kinds, plan, probe, has_mspti)
            }),
            None => self.attach(context, |plan, probe| plan.records(probe, has_mspti)),
        }
        let can_calibrate =
            self.plan.finds_steps() && self.plan.probes.iter().any(|probe| self.plan.calibrates(probe));
        if has_mspti && can_calibrate {
            self.calibration = Calibration::Running { cost: None };
            self.attach(context, Plan::calibrates);
        }
    }

    /// Probes the libraries that a starting job has loaded since the last call.
    ///
    /// Such a job loads each library when it first needs it: HCCL, for example, at its first collective.
    pub fn follow_new_libraries(&mut self, context: &mut CaptureContext, has_mspti: bool) {
        let has_new_code = context.schedule.start.is_of_new_job() && context.job.has_loaded_code();
        if !has_new_code || context.schedule.is_arming() {
            return;
        }
        let known_count = self.plan.probes.len();
        let is_armed = context.schedule.armed_at.is_some();
        let is_calibrating = self.calibration.is_running();
        self.attach(context, |plan, probe| {
            plan.counts_steps(probe)
                || (is_armed && plan.records(probe, has_mspti))
                || (is_calibrating && plan.calibrates(probe))
        });
        let new_probes = &self.plan.probes[known_count..];
        if new_probes.iter().any(|probe| probe.role == ProbeRole::Collective) {
            context.assembler.change(Assembler::on_probes_added);
        }
    }

    /// Places the wanted probes, also in libraries that have been loaded since the attach, such as libmspti.
    fn attach(&mut self, context: &mut CaptureContext, is_wanted: impl Fn(&Plan, &Probe) -> bool) {
        let Some(probes) = &mut self.probes else { return };
        let job = &mut context.job;
        let attached = job
            .refresh_maps()
            .and_then(|()| self.plan.resolve(&job.maps))
            .and_then(|()| probes.attach(&self.plan, |probe, _| is_wanted(&self.plan, probe)));
        match attached {
            Ok(refused) => context.notices.extend(notices::refused_probes(&refused)),
            Err(_) if job.has_ended() => {}
            Err(error) => {
                let diagnostic = Diagnostic::of(&error).prefixed("host calls are missing");
                context
                    .notices
                    .push(Notice::warning(NoticeKind::ProbesRefused, diagnostic));
            }
        }
    }

    /// Removes the calibration probes if their time has come.
    pub fn review_calibration(&mut self, context: &mut CaptureContext, now: Time) {
        let is_monitor = self.monitored_kinds.is_some();
        let Some(final_state) = self
            .calibration
            .final_state(context, self.budget, is_monitor, now)
        else {
            return;
        };
        self.calibration = final_state;
        info!("calibrated");
        context.assembler.change(Assembler::end_calibration);
        if let Some(probes) = &mut self.probes {
            probes.detach(&self.plan, &context.clock, |probe| self.plan.calibrates(probe));
        }
    }

    /// Measures the probes' costs at intervals, and removes the probes that cost too much.
    ///
    /// `needs_operators` says that kernels must be linked to their operators.
    pub fn enforce_budget(&mut self, context: &mut CaptureContext, needs_operators: bool, now: Time) {
        let Some(probes) = &mut self.probes else { return };
        if probes.recent_costs().age(now) < MEASURING_INTERVAL {
            return;
        }
        let plan = &self.plan;
        let shares = probes.recent_costs().shares(now);
        let costs: Vec<ProbeCost> = shares
            .map(|(index, thread_share)| ProbeCost {
                probe: &plan.probes[index],
                thread_share,
            })
            .collect();
        probes.restart_recent_costs(now);
        if let Calibration::Running { cost } = &mut self.calibration {
            let calibration_costs = costs.iter().filter(|cost| plan.calibrates(cost.probe));
            *cost = Some(CalibrationCost::of(
                calibration_costs.map(|cost| cost.thread_share),
            ));
        }

        let Some(over_budget) = OverBudget::find(costs, self.budget, plan, needs_operators) else {
            return;
        };
        let others_were_interrupted = probes.detach(plan, &context.clock, |probe| over_budget.drops(probe));
        let drops_operators = over_budget.drops_operators();
        context
            .assembler
            .change(move |assembler| assembler.on_probes_removed(drops_operators));
        context
            .notices
            .extend(over_budget.into_notices(others_were_interrupted, now));
    }

    /// Passes the events that the probes have reported to `emit`.
    pub fn poll(&mut self, clock: &Clock, emit: &mut impl FnMut(Event)) {
        if let Some(probes) = &mut self.probes {
            probes.poll(&self.plan, clock, emit);
        }
    }

    /// The overhead that the user is told about is that of the window, so its measuring starts again when
    /// that opens.
    pub fn on_window_opened(&mut self, now: Time) {
        if let Some(probes) = &mut self.probes {
            probes.restart_total_costs(now);
        }
    }

    /// Switches reporting off, and writes what the probes cost to `overhead`. They leave the job when `self`
    /// is dropped.
    pub fn stop(&mut self, clock: &Clock, overhead: &mut Overhead) {
        let Some(probes) = &mut self.probes else { return };
        let costs = probes.total_costs();
        overhead.probe_hits = costs.hits;
        overhead.busiest_thread_share = costs.busiest_thread_share(clock.now());
        probes.switch_off();
    }
}

/// Whether a monitor of these kinds needs the probe. A probe that fires for every kernel is placed only if it
/// must be.
fn monitor_needs(kinds: &BTreeSet<ActivityKind>, plan: &Plan, probe: &Probe, has_mspti: bool) -> bool {
    let kind = ActivityKind::of(probe.row.category.unwrap_or(Category::Api), &probe.name);
    let is_asked_for = kind.is_some_and(|kind| {
        kinds.contains(&kind) && (kind.is_memory_call() || plan.records(probe, has_mspti))
    });
    plan.counts_steps(probe) || is_asked_for || (!kinds.is_empty() && plan.records(probe, true))
}
