//! One run of `tensors`, from its options to its result.

use std::path::PathBuf;

use anyhow::{Result, bail};
use tracer_analysis::formats::monitor_output::rank_folders;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, RangeSet};

use super::config_file::ConfigFile;
use super::files;
use super::gaps::{self, EarlyEnd};
use super::observer::TensorObserver;
use super::sampler::TensorSampler;
use super::samples::TensorSamples;
use super::saved_inputs::{InputsFile, InputsWriter};
use super::settings::TensorSettings;
use super::watch::{StopConditions, WatchLoop};
use super::window::{Numbering, WindowStart};
use crate::commands::hang;
use crate::commands::job::FoundJobs;
use crate::exporters::{Csv, Exporters, Jsonl, Rotation, Sqlite, TensorBoard};
use crate::target::Trainer;
use crate::worker::tensors::SampleTensors;

/// The JSON lines that take the place of msprobe's `"format": "api"`.
const API_FILE: &str = "tensors.jsonl";

/// What the user asks of a run.
pub struct TensorOptions {
    pub settings: TensorSettings,
    /// msprobe's file, if the settings came from one. Its edits are followed.
    pub config_file: Option<ConfigFile>,
    pub start: WindowStart,
    /// The Python function whose return ends a step.
    pub marker: Option<String>,
    pub stop_conditions: StopConditions,
    pub outputs: OutputPaths,
}

/// Where a run writes.
pub struct OutputPaths {
    /// The folder for the files in msprobe's layout.
    pub root: PathBuf,
    pub tensorboard: Option<PathBuf>,
    pub sqlite: Option<PathBuf>,
    pub jsonl: Option<PathBuf>,
    /// The folder for the inputs of a module that makes a NaN or an infinity.
    pub saved_inputs: Option<PathBuf>,
}

/// A run whose ranks are chosen and whose outputs are open. It has put no hook in the job yet.
pub struct PreparedRun {
    found: FoundJobs,
    trainers: Vec<Trainer>,
    options: TensorOptions,
    csv: Csv,
    exporters: Exporters,
    inputs_writer: Option<InputsWriter>,
}

/// What a run found. At least one step was sampled, unless the run was asked to stop before that.
pub struct TensorResult {
    /// The settings at the end of the run.
    pub settings: TensorSettings,
    /// It is `None` if no window was chosen.
    pub numbering: Option<Numbering>,
    pub samples: TensorSamples,
    /// The folder with the files in msprobe's layout.
    pub root: PathBuf,
    pub saved_inputs: Vec<InputsFile>,
    /// What was missed or lost. The observer has not been given these notices.
    pub outcome: CaptureOutcome,
    /// All notices about msprobe's file. None of them makes the result incomplete.
    pub config_notices: Vec<Notice>,
}

impl PreparedRun {
    /// Finds what would make the run fail, as far as that is possible without running code in the job.
    pub fn new(mut found: FoundJobs, options: TensorOptions) -> Result<Self> {
        hang::number_ranks(&mut found)?;
        let mut trainers = wanted_trainers(found.one_job()?, &options.settings.ranks)?;
        found.notices.extend(keep_first_world(&mut trainers));
        let outputs = &options.outputs;
        for trainer in &trainers {
            files::check_replaceable(&outputs.root, trainer.rank.rank, &options.settings.measurements)?;
        }

        let mut csv = Csv::open(&outputs.root)?;
        let mut tensorboard = outputs.tensorboard.as_ref();
        let mut jsonl = outputs.jsonl.clone();
        if let Some(file) = &options.config_file {
            let format = &file.config.output_format;
            csv.digits = format.digits;
            csv.steps_per_file = format.steps_per_file.unwrap_or(1);
            if format.is_tensorboard {
                tensorboard.get_or_insert(&outputs.root);
            }
            if format.is_api {
                jsonl.get_or_insert(outputs.root.join(API_FILE));
            }
            if let Some(times) = &format.appends_to {
                let folders = rank_folders(&outputs.root, times).into_iter();
                csv.continued_folders = folders.map(|folder| (folder.rank, folder.path)).collect();
            }
        }
        let mut exporters = Exporters::default();
        exporters.add(format!("the folder {}", outputs.root.display()), csv.clone())?;
        if let Some(path) = tensorboard {
            exporters.add(
                format!("--tensorboard {}", path.display()),
                TensorBoard::open(path, false)?,
            )?;
        }
        if let Some(path) = &outputs.sqlite {
            exporters.add(format!("--sqlite {}", path.display()), Sqlite::open(path)?)?;
        }
        if let Some(path) = &jsonl {
            exporters.add(
                format!("--jsonl {}", path.display()),
                Jsonl::open(path, Rotation::default())?,
            )?;
        }
        let inputs_writer = outputs
            .saved_inputs
            .as_deref()
            .map(InputsWriter::open)
            .transpose()?;

        Ok(Self {
            found,
            trainers,
            options,
            csv,
            exporters,
            inputs_writer,
        })
    }

    /// Samples the job until the window ends or a stop condition holds, and writes the files.
    pub fn run(mut self, observer: &mut dyn TensorObserver) -> Result<TensorResult> {
        let mut options = self.options;
        let hosts = &self.found.hosts;
        let session = hosts.start(&self.trainers, |_, trainers| SampleTensors {
            trainers,
            marker: options.marker.clone(),
        })?;
        let mut sampler = TensorSampler::new(options.settings, options.start, hosts.clock_error());
        for (trainer, send) in self.trainers.iter().zip(session.trainer_senders()) {
            sampler.add_rank(trainer.label(), send);
        }

        let watch_loop = WatchLoop {
            session,
            sampler: &mut sampler,
            exporters: &self.exporters,
            config_file: options.config_file.as_mut(),
            inputs_writer: self.inputs_writer.as_mut(),
            observer,
        };
        let early_end = watch_loop.run(options.stop_conditions)?;
        if sampler.samples.steps.is_empty() {
            explain_no_samples(&sampler, early_end)?;
        }

        let root = options.outputs.root;
        let mut notices = self.exporters.finish();
        notices.extend(files::write_all(
            &root,
            &self.csv,
            &sampler.samples,
            &sampler.settings.measurements,
        ));
        let mut saved_inputs = Vec::new();
        if let Some(writer) = self.inputs_writer {
            saved_inputs = writer.files;
            notices.extend(writer.notices);
        }
        notices.extend(gaps::notices(&sampler, early_end));

        let mut outcome = outcome_with(self.found.all_notices());
        outcome.merge(outcome_with(notices));
        Ok(TensorResult {
            settings: sampler.settings,
            numbering: sampler.window.map(|window| window.numbering),
            samples: sampler.samples,
            root,
            saved_inputs,
            outcome,
            config_notices: options.config_file.map(|file| file.notices).unwrap_or_default(),
        })
    }
}

/// An empty list of ranks means all.
fn wanted_trainers(trainers: &[Trainer], ranks: &[u32]) -> Result<Vec<Trainer>> {
    let mut wanted = trainers.to_vec();
    wanted.retain(|trainer| ranks.is_empty() || ranks.contains(&trainer.rank.rank));
    if wanted.is_empty() {
        let advice = "Change that list, or choose other hosts.";
        bail!(Diagnostic::new("none of module_ranks is here").with_advice(advice));
    }
    Ok(wanted)
}

/// The worlds of a job on Ray have no steps in common. Returns a notice if ranks are left out.
fn keep_first_world(trainers: &mut Vec<Trainer>) -> Option<Notice> {
    let world = |trainer: &Trainer| trainer.rank.role.as_ref().map(|role| role.world.name.clone());
    let first = world(trainers.first()?);
    let others = trainers.extract_if(.., |trainer| world(trainer) != first);
    let left_out: RangeSet = others.map(|trainer| trainer.rank.rank.into()).collect();
    let text = format!(
        "not sampled, because the steps there are different ones: {}",
        left_out.labelled("rank")
    );
    let notice = Notice::warning(NoticeKind::NotSeen, text)
        .with_advice("Choose them with --ranks. `npu-trace list` shows their roles.");
    (!left_out.is_empty()).then_some(notice)
}

/// A run that sampled no step is an error, if a rank failed or the run ended early.
fn explain_no_samples(sampler: &TensorSampler, early_end: Option<EarlyEnd>) -> Result<()> {
    if let Some(failure) = sampler.ranks.iter().find_map(|rank| rank.failure.clone()) {
        bail!(failure);
    }
    if let Some(early_end) = early_end {
        let advice = "A step ends when the job calls its optimizer, or when a server has run a batch. Name another \
                      end with --step-marker py:FUNCTION. If the job may be idle or hung, try `npu-trace hang`.";
        bail!(Diagnostic::new(format!("{early_end}, and no step was sampled")).with_advice(advice));
    }
    Ok(())
}

fn outcome_with(notices: Vec<Notice>) -> CaptureOutcome {
    CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    }
}
