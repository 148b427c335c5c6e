//! The checks of one job, from `/proc` and its files alone.

use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, StepRule};

use super::{Check, CheckState};
use crate::capture::{CaptureOptions, OLD_MSPTI_COST, TracedProcess, point_to_trainers};
use crate::plan::Plan;
use crate::sources::agent::check_circumstances;
use crate::sources::vendor_profiler_is_running;

pub fn job(job: &TracedProcess, options: &CaptureOptions) -> Vec<Check> {
    let versions = job.rank.versions.iter().filter(|(name, _)| *name != "CANN");
    let versions: String = versions
        .map(|(name, version)| format!(", {name} {version}"))
        .collect();
    let mut checks = vec![
        Check::new("job", CheckState::Ok, format!("{}{versions}", job.rank.title())),
        cann(job),
        mspti(job, options),
        agent(job),
    ];
    match job.plan(options) {
        Ok((plan, rule, _, notices)) => {
            checks.push(step_marker(&plan, &rule, &notices));
            checks.extend(libraries(&plan));
        }
        Err(error) => checks.push(Check::new(
            "step marker",
            CheckState::Failed,
            format!("{error:#}"),
        )),
    }
    checks
}

fn with_advice(notice: &Notice) -> String {
    let text = notice.diagnostic.text.trim_start_matches("no device data: ");
    notice
        .diagnostic
        .advice
        .as_ref()
        .map_or_else(|| text.into(), |advice| format!("{text}\n{advice}"))
}

fn cann(job: &TracedProcess) -> Check {
    match &job.install {
        Some(install) => {
            let version = install.version.as_deref().unwrap_or("unknown version");
            Check::new(
                "CANN",
                CheckState::Ok,
                format!("{version} in {}", install.directory().display()),
            )
        }
        None => {
            let advice =
                point_to_trainers().unwrap_or_else(|| "Only its steps and ranges can be traced.".into());
            Check::new(
                "CANN",
                CheckState::Failed,
                Diagnostic::new("not loaded in this process").with_advice(advice),
            )
        }
    }
}

fn mspti(job: &TracedProcess, options: &CaptureOptions) -> Check {
    let (state, text) = match job.install.as_ref().map(|_| job.usable_mspti(true)) {
        None => (CheckState::Skipped, "no CANN".into()),
        Some(Err(notice)) => (CheckState::Failed, with_advice(&notice)),
        Some(Ok(_)) if vendor_profiler_is_running(&job.process) => (
            CheckState::Failed,
            "the job's own profiler is recording\nAttach when it has finished.".into(),
        ),
        Some(Ok(_)) if job.needs_consent() => {
            let advice = if options.allow_old_mspti {
                ""
            } else {
                "\nAccept that with --allow-old-mspti."
            };
            (CheckState::Warning, format!("{OLD_MSPTI_COST}{advice}"))
        }
        Some(Ok(mspti)) => (
            CheckState::Ok,
            format!(
                "{}{}",
                mspti.library.display(),
                if mspti.is_loaded { " (loaded)" } else { "" }
            ),
        ),
    };
    Check::new("MSPTI", state, text)
}

fn agent(job: &TracedProcess) -> Check {
    let status = job.process.status();
    let field = |name| {
        status
            .as_ref()
            .ok()
            .and_then(|status| status.number(name))
            .filter(|value| *value != 0)
    };
    let (state, text) = match (check_circumstances(&job.process, &job.maps), field("TracerPid"), field("Seccomp")) {
        (Err(error), ..) => (CheckState::Failed, format!("{error:#}")),
        (_, Some(debugger), _) => (CheckState::Failed, format!("process {debugger}, a debugger or tracer, holds the job\nDetach it first.")),
        (.., Some(_)) => (CheckState::Warning, "the job has a seccomp filter\nIt is read at the attach, and the agent is not loaded if it could kill.".into()),
        _ => (CheckState::Ok, "can be loaded".into()),
    };
    Check::new("agent", state, text)
}

fn step_marker(plan: &Plan, rule: &StepRule, notices: &[Notice]) -> Check {
    let doubt = notices.iter().find(|notice| {
        [
            NoticeKind::NoSteps,
            NoticeKind::NoRangeEnds,
            NoticeKind::NoBackward,
        ]
        .contains(&notice.kind)
    });
    match (doubt, rule) {
        (Some(notice), _) => Check::new("step marker", CheckState::Warning, with_advice(notice)),
        (None, _) if !plan.finds_steps() => Check::new("step marker", CheckState::Warning, "none found"),
        (None, StepRule::Optimizer) => Check::new(
            "step marker",
            CheckState::Ok,
            "torch's Optimizer.step and backward pass",
        ),
        (None, StepRule::Range(name)) => Check::new(
            "step marker",
            CheckState::Ok,
            format!("ranges are visible; looking for {name}"),
        ),
        (None, StepRule::Function) => Check::new("step marker", CheckState::Ok, "the function can be probed"),
    }
}

fn libraries(plan: &Plan) -> Vec<Check> {
    let check = |names: &[String]| {
        let is_named = |file: usize| names.iter().any(|name| plan.files[file].is_named(name));
        let functions = plan.probes.iter().filter(|probe| is_named(probe.file)).count();
        let (state, text) = match ((0..plan.files.len()).find(|file| is_named(*file)), functions) {
            (None, _) => (CheckState::Skipped, "not loaded".into()),
            (Some(_), 0) => (
                CheckState::Warning,
                "none of its functions can be probed, so its calls will be missing\n-vv lists them.".into(),
            ),
            (Some(_), 1) => (CheckState::Ok, "1 function can be probed".into()),
            (Some(_), count) => (CheckState::Ok, format!("{count} functions can be probed")),
        };
        Check::new(&names[0], state, text)
    };
    plan.catalogued_libraries().into_iter().map(check).collect()
}
