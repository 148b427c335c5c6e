//! Shows a capture as it runs, and passes on the user's wish to stop it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::{quantities, terminal};
use crate::capture::{Capture, Observer, Phase};
use crate::timeline::assemble::{Length, Signs};
use crate::timeline::{MILLISECOND, Notice, SECOND, Time};

/// How long without a step before the user is told what else to try.
const HINT_AFTER: Time = 3 * SECOND;

pub struct Progress {
    interruptions: Arc<AtomicUsize>,
    /// What the user named with `--step-marker`.
    marker: Option<String>,
    started_at: Option<Time>,
    shown: Option<(Phase, String, Time)>,
    has_hinted: bool,
    /// Set if the window never opened: lines of what to try, unless the user has been told.
    pub advice: Option<String>,
}

impl Progress {
    /// From here on, Ctrl-C, SIGTERM and SIGHUP finish the trace instead of ending the process.
    pub fn new(marker: Option<String>) -> Result<Self> {
        let interruptions = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            let count = interruptions.clone();
            // A dropped connection sends several hang-ups, which must not count as impatience.
            let most = if signal == SIGINT { usize::MAX } else { 1 };
            let add = move || {
                let _ =
                    count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| (n < most).then(|| n + 1));
            };
            // SAFETY: the handler only updates an atomic.
            unsafe { signal_hook::low_level::register(signal, add) }?;
        }
        // A limit on file size then fails the write, like a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
        Ok(Self { interruptions, marker, started_at: None, shown: None, has_hinted: false, advice: None })
    }

    fn hint(&mut self, capture: &Capture, waited: Time) {
        let position = capture.position();
        // Optimizers that run with no backward pass keep moving the end of one endless step.
        let is_stepping = position.step_time.is_some() || capture.signs().backward_passes > 0;
        let last_end = position.last_step_end.filter(|_| is_stepping);
        let quiet = last_end.map_or(waited, |end| capture.now() - end);
        // Once a step has been seen, only a silence far longer than a step is news.
        let usual = last_end.map_or(0, |_| position.step_time.map_or(30 * SECOND, |step| 5 * step));
        if quiet > HINT_AFTER.max(usual) {
            let advice = self.what_to_try(capture, &capture.signs());
            terminal::note(&format!(
                "no step has ended in the last {} s; still waiting\n{advice}",
                quiet / SECOND
            ));
            self.has_hinted = true;
        }
    }

    fn what_to_try(&self, capture: &Capture, signs: &Signs) -> String {
        let mut lines = Vec::new();
        if capture.position().step_time.is_some() {
            lines.push("Steps came before: the job may be evaluating, saving a checkpoint, or stuck.".into());
        } else if signs.idle_optimizers > 0 && signs.backward_passes == 0 {
            lines.push("The optimizer runs with no backward pass. Try: --step-marker Optimizer.step".into());
        } else if signs.backward_passes > 0 && self.marker.is_none() {
            lines.push(
                "Backward passes are running, so steps may just be long, or the optimizer compiled.".into(),
            );
        } else if signs.range_names.is_empty()
            && let Some(elsewhere) = capture.job().point_elsewhere(false)
        {
            lines.push(format!("This may be a launcher. {elsewhere}"));
        }
        if !signs.range_names.is_empty() && capture.position().step_time.is_none() {
            let names: Vec<String> =
                signs.range_names.iter().take(6).map(|name| terminal::printable(name)).collect();
            lines.push(format!("Ranges seen: {}", names.join(", ")));
        }
        lines.push(
            "For inference or a custom loop, name what ends a step with --step-marker RANGE or \
             --step-marker LIBRARY:SYMBOL, or record by time with --duration 5s."
                .into(),
        );
        lines.join("\n")
    }
}

impl Observer for Progress {
    fn progress(&mut self, phase: Phase, capture: &Capture) {
        let (now, position, extent) = (capture.now(), capture.position(), capture.extent());
        let waited = now - *self.started_at.get_or_insert(now);
        let is_timed = matches!(extent.length, Length::Time(_));
        if phase == Phase::Writing && position.window_start.is_none() {
            let is_news = !self.has_hinted && position.step_time.is_none();
            self.advice = Some(if is_news {
                self.what_to_try(capture, &capture.signs()) + "\n"
            } else {
                String::new()
            });
        } else if !self.has_hinted
            && ((phase == Phase::Waiting && extent.first_step > 0)
                || (phase == Phase::Recording && !is_timed))
        {
            self.hint(capture, waited);
        }

        let step = position.steps_ended;
        let text = match (phase, extent.length) {
            (Phase::Waiting, _) if extent.first_step == 0 => "arming".into(),
            (Phase::Waiting, _) if step == 0 => "waiting for the step under way to end".into(),
            (Phase::Waiting, _) => {
                let pace = position.step_time.map(|time| format!(", {} a step", quantities::time(time)));
                format!("waiting: step {step} of {}{}", extent.first_step, pace.unwrap_or_default())
            }
            (Phase::Recording, Length::Steps(count)) => {
                let nth = (step.saturating_sub(extent.first_step) + 1).min(count);
                format!("recording step {} ({nth} of {count})", extent.first_step + nth - 1)
            }
            (Phase::Recording, Length::Time(length)) => {
                let elapsed = position.window_start.map_or(0, |start| (now - start).min(length));
                format!("recording: {} of {} s", elapsed / SECOND, length as f64 / 1e9)
            }
            (Phase::Draining, _) => "waiting for the last records".into(),
            (Phase::Writing, _) => "writing".into(),
        };

        // A log gets each phase, and within one a line now and then.
        let (is_live, last) = (terminal::is_live(), self.shown.as_ref());
        let pause = if is_live { 50 * MILLISECOND } else { SECOND.max(waited / 10) };
        if last.is_none_or(|(last_phase, last_text, at)| {
            *last_phase != phase || (*last_text != text && now - at > pause)
        }) {
            if is_live {
                terminal::status(&text)
            } else {
                terminal::line(&text)
            }
            self.shown = Some((phase, text, now));
        }
    }

    fn notice(&mut self, notice: &Notice) {
        let advice = notice.advice.as_deref().map(|advice| format!("\n{advice}")).unwrap_or_default();
        let text = format!("{}{advice}", terminal::printable(&notice.text));
        if notice.incomplete {
            terminal::warning(&text)
        } else {
            terminal::note(&text)
        }
        self.shown.take_if(|_| terminal::is_live());
    }

    fn interruptions(&self) -> usize {
        self.interruptions.load(Ordering::Relaxed)
    }
}
