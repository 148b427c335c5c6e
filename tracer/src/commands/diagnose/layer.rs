//! Finds the layer in which a job that diverges makes its first NaN, with `tensors`.

use std::path::Path;

use anyhow::Result;
use tracer_analysis::analysis::diagnosis::{Diagnosis, NextStep};
use tracer_analysis::model::language::tr;
use tracer_analysis::model::text::counted;
use tracer_analysis::model::{SECOND, Time};
use tracer_analysis::render::diagnosis::ExaminedJob;

use super::folder;
use crate::commands::job::FoundJobs;
use crate::commands::tensors::{
    Measurements, OutputPaths, PreparedRun, StopConditions, TensorObserver, TensorOptions, TensorSamples,
    TensorSettings, WindowStart,
};

/// `tensors` takes an overflow under loss scaling for an anomaly only after many steps in a row.
const MAX_STEPS: u64 = 30;
const MAX_TIME: Time = 30 * SECOND;
const NO_STEP_TIMEOUT: Time = 120 * SECOND;

/// Adds what it finds to the diagnosis.
pub fn find(
    found: FoundJobs,
    job: &mut ExaminedJob,
    directory: &Path,
    observer: &mut dyn TensorObserver,
) -> Result<()> {
    let result = PreparedRun::new(found, options(directory))?.run(observer)?;
    job.outcome.merge(result.outcome);
    job.diagnosis
        .update(|diagnosis| add_first_anomaly(diagnosis, &result.samples));
    Ok(())
}

fn add_first_anomaly(diagnosis: &mut Diagnosis, samples: &TensorSamples) {
    diagnosis.next = NextStep::FollowTensors;
    let Some(&first) = samples.alerts.firsts().first() else {
        let steps = counted(samples.steps.len(), "step");
        diagnosis.text += &tr!(
            " In {steps}, no activation and no gradient was NaN or infinite.",
            steps
        );
        return;
    };
    diagnosis.text += &tr!(" The first {rule} is now in {first}.", rule = first.rule, first);
    diagnosis.location = Some(first.name_in_model.to_string());
    if !first.from_any_rank && first.other_ranks.is_empty() {
        diagnosis.culprits = vec![first.rank];
    }
}

fn options(directory: &Path) -> TensorOptions {
    TensorOptions {
        settings: TensorSettings {
            measurements: Measurements {
                grads: true,
                forward: true,
                backward: true,
                ..Measurements::default()
            },
            rules: Vec::new(),
            interval: 1,
            step_count: Some(MAX_STEPS),
            not_before: 0,
            ranks: Vec::new(),
        },
        config_file: None,
        start: WindowStart::AfterSteps(1),
        marker: None,
        stop_conditions: StopConditions {
            duration: Some(MAX_TIME),
            until_alert: true,
            no_step_timeout: NO_STEP_TIMEOUT,
        },
        outputs: OutputPaths {
            root: directory.join(folder::TENSORS),
            tensorboard: None,
            sqlite: None,
            jsonl: None,
            saved_inputs: None,
        },
    }
}
