//! `npu-trace tensors`.

mod args;
mod files;
mod follower;
mod gaps;
mod inputs;
mod result;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::text::{counted, printable};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, NoticeKind, Usage};

pub use self::args::Args;
use self::follower::Follower;
use self::inputs::Inputs;
use super::warnings::Warnings;
use super::{Status, require_root, terminal};
use crate::capture::counts_from_now;
use crate::commands::hang;
use crate::commands::tensors::{Session, Start};
use crate::exporters::{Csv, Exporters, Sqlite, TensorBoard};
use crate::hosts::{self, HostEvent};
use crate::os::signals::Interruptions;
use crate::sources::bridge::PythonEvent;
use crate::worker::tensors::{SampleTensors, TensorEvent};

const TURN: Duration = Duration::from_millis(50);
const HINT_AFTER: Duration = Duration::from_secs(5);
/// For the ranks to confirm that their hooks are out, and for the last ones to end a step when the others have.
const PATIENCE: Duration = Duration::from_secs(10);
/// For the step of the first alert to end on every rank.
const ALERT_PATIENCE: Duration = Duration::from_secs(60);

/// Why it ended before its window did.
type Cutoff = Option<(NoticeKind, String)>;

pub fn run(args: Args) -> Result<Status> {
    if !args.selectors.names_any() {
        bail!(Usage::new(
            "which job?",
            "Name it with --pid, --all, --hosts, --slurm-job or --kube."
        ));
    }
    let mut follower = args.config.as_deref().map(Follower::open).transpose()?;
    let config = follower.as_ref().map(|it| it.config.clone());
    let mut settings = config
        .as_ref()
        .map_or_else(|| args.settings(), |it| it.settings.clone());
    settings.count = args.iterations.or(settings.count);
    ensure!(
        settings.count != Some(0),
        Diagnostic::new("collect_times is 0, so there is nothing to do")
            .with_advice("Raise it, or give --iterations.")
    );
    if !args.selectors.is_remote() {
        require_root("tensors --pid PID")?;
    }
    let mut found = args.selectors.find()?;
    hang::number_ranks(&mut found)?;
    let (mut ending, mut trainers) = (
        CaptureOutcome {
            notices: found.all_notices(),
            ..CaptureOutcome::default()
        },
        found.one_job()?.to_vec(),
    );
    trainers.retain(|it| settings.ranks.is_empty() || settings.ranks.contains(&it.rank.rank));
    ensure!(
        !trainers.is_empty(),
        Diagnostic::new("none of module_ranks is here")
            .with_advice("Change that list, or choose other hosts.")
    );

    let root = args
        .output
        .clone()
        .or(std::env::var_os("MONITOR_OUTPUT_DIR").map(PathBuf::from))
        .unwrap_or("monitor_output".into());
    trainers
        .iter()
        .try_for_each(|it| files::check(&root, it.rank.rank, &settings.measures))?;
    let (mut csv, mut outlets) = (Csv::open(&root)?, Exporters::default());
    if let Some(config) = &config {
        (csv.digits, csv.steps_a_file) = (config.digits, config.steps_a_file.unwrap_or(1));
    }
    outlets.add(format!("the folder {}", root.display()), csv.clone())?;
    if let Some(path) = args
        .tensorboard
        .as_ref()
        .or(config.is_some_and(|it| it.is_for_tensorboard).then_some(&root))
    {
        outlets.add(
            format!("--tensorboard {}", path.display()),
            TensorBoard::open(path, false)?,
        )?;
    }
    if let Some(path) = &args.sqlite {
        outlets.add(format!("--sqlite {}", path.display()), Sqlite::open(path)?)?;
    }

    let mut inputs = args.save_inputs.as_deref().map(Inputs::open).transpose()?;

    let interruptions = Interruptions::default();
    interruptions.catch()?;
    let mut session = Session::new(settings, args.start());
    let mut words = found
        .hosts
        .start(&trainers, |_, trainers| SampleTensors { trainers })?;
    for (trainer, send) in trainers.iter().zip(words.trainer_senders()) {
        session.add(trainer.label(), send);
    }
    let cutoff = watch(
        &args,
        &mut session,
        &mut words,
        &outlets,
        follower.as_mut(),
        inputs.as_mut(),
        &interruptions,
    )?;
    if let Some(failure) = session
        .members
        .iter()
        .find_map(|it| it.failure.as_ref())
        .filter(|_| session.steps.is_empty())
    {
        bail!(failure.clone());
    } else if let Some((_, cause)) = cutoff.as_ref().filter(|_| session.steps.is_empty()) {
        bail!(
            Diagnostic::new(format!("{cause}, and no step was sampled")).with_advice(
                "A step ends when the job calls its optimizer. If the job may be hung, try `npu-trace hang`."
            )
        );
    }
    let (saved, unsaved) = inputs.map(|it| (it.files, it.notices)).unwrap_or_default();
    let notices = [
        outlets.finish(),
        files::write(&root, &csv, &session),
        unsaved,
        gaps::notices(&session, cutoff),
    ]
    .concat();
    ending.merge(CaptureOutcome {
        notices,
        ..CaptureOutcome::default()
    });
    Warnings::show_all(&ending, trainers.len() > 1);
    ending
        .notices
        .extend(follower.into_iter().flat_map(|it| it.notices));
    terminal::result(&if args.json {
        result::json(&session, &root, &saved, &ending)
    } else {
        result::text(&session, &root, &saved, &ending)
    });
    Ok(Status::of(ending.is_complete()).or_finding(args.fail_on_finding && session.alerts.count > 0))
}

fn watch(
    args: &Args,
    session: &mut Session,
    words: &mut hosts::Session<SampleTensors>,
    outlets: &Exporters,
    mut follower: Option<&mut Follower>,
    mut inputs: Option<&mut Inputs>,
    interruptions: &Interruptions,
) -> Result<Cutoff> {
    let (mut shown, mut cutoff, mut alerted_at) = (Shown::default(), None, None);
    let (mut stepped_at, mut first_step_at, mut opened_at, mut stopped_at) =
        (Instant::now(), None, None, None::<Instant>);
    while !session.is_over()
        && stopped_at.is_none_or(|at| at.elapsed() < PATIENCE)
        && interruptions.count() < 2
    {
        for (place, word) in receive(words) {
            if matches!(word, TensorEvent::Python(PythonEvent::Step(_))) {
                stepped_at = Instant::now();
                first_step_at.get_or_insert(stepped_at);
            }
            if let (Some(inputs), TensorEvent::Python(news)) = (&mut inputs, &word) {
                inputs.hear(&session.members[place].who, news);
            }
            session
                .hear(place, word)?
                .into_iter()
                .for_each(|message| outlets.send(message));
        }
        if session.window.is_none()
            && session.steps_held() > 2
            && first_step_at.is_some_and(|at: Instant| at.elapsed() > PATIENCE)
        {
            session.choose_window(true)?;
        }
        let is_told_to_end = follower
            .as_mut()
            .is_some_and(|it| it.follow(session, args.iterations));
        shown.update(session, args.start(), stepped_at.elapsed());

        opened_at = opened_at.or(session.steps.first().map(|_| Instant::now()));
        let is_time_over = args
            .duration
            .zip(opened_at)
            .is_some_and(|(length, at)| at.elapsed().as_nanos() >= length as u128);
        // That step may never end.
        let first = session.alerts.anomalies.first().filter(|_| args.until_alert);
        let has_alert = first.is_some_and(|it| {
            session.has_passed(it.step)
                || alerted_at.get_or_insert_with(Instant::now).elapsed() > ALERT_PATIENCE
        });
        if stopped_at.is_none() {
            if interruptions.count() > 0 {
                cutoff = Some((NoticeKind::Interrupted, "interrupted".into()));
            } else if stepped_at.elapsed().as_nanos() > args.timeout as u128 {
                cutoff = Some((
                    NoticeKind::TimedOut,
                    format!("no step ended for {} s", stepped_at.elapsed().as_secs()),
                ));
            } else if !(is_time_over || has_alert || is_told_to_end) {
                continue;
            }
            session.stop();
            stopped_at = Some(Instant::now());
        }
    }
    if session.window.is_none() {
        session.choose_window(true)?;
        session
            .take_held()
            .into_iter()
            .for_each(|message| outlets.send(message));
    }
    let has_job_ended = stopped_at.is_none()
        && !session.is_complete()
        && session.members.iter().all(|it| it.failure.is_none());
    Ok(cutoff.or(has_job_ended.then(|| (NoticeKind::JobEnded, "the job ended".into()))))
}

/// Waits a moment for an event. A host that is lost gives a last event for each of its ranks.
fn receive(session: &mut hosts::Session<SampleTensors>) -> Vec<(usize, TensorEvent)> {
    match session.receive_within(TURN) {
        Some((host, HostEvent::Reply(event))) => session
            .trainer_of(host, &event)
            .map(|index| (index, event.value))
            .into_iter()
            .collect(),
        Some((host, HostEvent::Failed(error))) => {
            let host = &session.hosts[host];
            let error = error.prefixed(format!("lost {}", host.name));
            host.trainers
                .iter()
                .map(|index| (*index, TensorEvent::Gone(Some(error.clone()))))
                .collect()
        }
        Some((_, HostEvent::Done)) | None => Vec::new(),
    }
}

/// What the user has been told on the way.
#[derive(Default)]
struct Shown {
    has_window: bool,
    has_hinted: bool,
    steps: usize,
    rules: Vec<&'static str>,
    at: Option<Instant>,
}

impl Shown {
    fn update(&mut self, session: &Session, start: Start, quiet: Duration) {
        if let Some((first, whose)) = session
            .window
            .as_ref()
            .filter(|_| !std::mem::replace(&mut self.has_window, session.window.is_some()))
        {
            let numbers = whose
                .as_ref()
                .map_or("counted from now".into(), |whose| format!("by {whose} count"));
            terminal::line(&printable(&format!("Sampling from step {first}, {numbers}.")));
            if let Start::After(steps) = start {
                let hint = counts_from_now(
                    steps,
                    whose
                        .as_deref()
                        .map(|whose| (first.saturating_sub(steps) + 1, whose)),
                );
                Warnings::show_all(
                    &CaptureOutcome {
                        notices: hint.into_iter().collect(),
                        ..CaptureOutcome::default()
                    },
                    false,
                );
            }
        }
        if !self.has_window && quiet > HINT_AFTER && !std::mem::replace(&mut self.has_hinted, true) {
            terminal::note(
                "no optimizer's step has ended in 5 s; still waiting\nIf the job may be hung, try `npu-trace hang`.",
            );
        }
        // Another rank may yet have an earlier one.
        for first in session
            .alerts
            .firsts()
            .into_iter()
            .filter(|it| session.has_passed(it.step))
        {
            if !self.rules.contains(&first.rule) {
                self.rules.push(first.rule);
                terminal::line(&printable(&format!("alert, {}: {first}", first.rule)));
            }
        }
        let pause = Duration::from_millis(if terminal::is_live() { 100 } else { 5000 });
        if let Some(last) = session
            .steps
            .last()
            .filter(|_| session.steps.len() != self.steps && self.at.is_none_or(|at| at.elapsed() > pause))
        {
            (self.steps, self.at) = (session.steps.len(), Some(Instant::now()));
            let skipped = match session.training.skipped().count() {
                0 => String::new(),
                count => format!(", {count} skipped"),
            };
            let anomalies = counted(session.alerts.count as usize, "anomaly");
            terminal::progress(&format!(
                "sampled step {last} ({} so far{skipped}), {anomalies}",
                self.steps
            ));
        }
    }
}
