//! A monitor's standard output and error. It is an outlet like any other, since a terminal or a pipe can stall too.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc::Sender;

use anyhow::Result;
use serde_json::json;
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, RankMetrics};
use tracer_analysis::model::text::{printable, shorten};
use tracer_analysis::model::{RangeSet, Time};

use super::table::{self, clock_time};
use crate::cli::terminal;
use crate::cli::warnings::Warnings;
use crate::exporters::Exporter;
use crate::os::Clock;
use crate::worker::monitor::MonitorCommand;

/// The table's lines other than ranks, at most.
const OTHER_LINES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Drawn again in place, below what has been said.
    Table,
    Lines,
    Json,
}

pub struct Screen {
    form: Form,
    commands: Sender<MonitorCommand>,
    warnings: Warnings,
    /// Until the next flush, so that a job's ranks are told of together.
    moves: BTreeMap<(&'static str, String), Vec<u64>>,
    text: String,
    figures: BTreeMap<RankLabel, RankMetrics>,
    /// The end of the newest interval, and its length.
    interval: (Time, Time),
    lines_drawn: usize,
}

impl Screen {
    pub fn new(form: Form, commands: Sender<MonitorCommand>) -> Self {
        let (mut warnings, moves, text, figures, interval): (Warnings, _, _, _, _) = Default::default();
        warnings.names_ranks = true;
        Self {
            form,
            commands,
            warnings,
            moves,
            text,
            figures,
            interval,
            lines_drawn: 0,
        }
    }

    fn add_json(&mut self, event: &str, mut value: serde_json::Value) {
        value["event"] = event.into();
        self.text += &format!("{value}\n");
    }

    /// A reader that has gone ends the monitor, as it would end `top`.
    fn print(&self, text: &str) -> Result<()> {
        let mut out = io::stdout().lock();
        match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                _ = self.commands.send(MonitorCommand::Stop)
            }
            other => other?,
        }
        Ok(())
    }

    fn draw(&mut self) -> Result<()> {
        let (width, height) = terminal_size::terminal_size()
            .map_or((80, 24), |(width, height)| (width.0.into(), height.0.into()));
        let (now, length) = self.interval;
        let mut lines = vec![format!(
            "{}, the last {:.1} s. Ctrl-C ends it.",
            clock_time(now),
            length as f64 / 1e9
        )];
        lines.extend(table::table(
            &self.figures.values().collect::<Vec<_>>(),
            now,
            usize::saturating_sub(height, OTHER_LINES).max(8),
        ));
        lines.truncate(height.max(2) - 1);
        self.lines_drawn = lines.len();
        let is_coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let finish = |line: &String| match shorten(line, width) {
            line if is_coloured && line.ends_with("STRAGGLER") => format!("\x1b[1;33m{line}\x1b[0m\n"),
            line => line + "\n",
        };
        self.print(&lines.iter().map(finish).collect::<String>())
    }
}

impl Exporter for Screen {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        let is_json = self.form == Form::Json;
        match message {
            MonitorMessage::Joined(who) | MonitorMessage::Left(who) => {
                let has_joined = matches!(message, MonitorMessage::Joined(_));
                let verb = if has_joined {
                    "Monitoring"
                } else {
                    "No longer monitoring"
                };
                self.moves
                    .entry((verb, who.job.clone()))
                    .or_default()
                    .push(who.rank.into());
                self.figures.remove(who);
                is_json.then(|| self.add_json(if has_joined { "joined" } else { "left" }, json!(who)));
            }
            MonitorMessage::Interval(interval) if is_json => self.add_json("interval", json!(interval)),
            MonitorMessage::Interval(interval) => {
                self.interval = (interval.end_ns, interval.end_ns - interval.start_ns);
                for it in &interval.ranks {
                    if self.form == Form::Lines {
                        self.text += &(table::line(it, interval.end_ns) + "\n");
                    } else {
                        let latest = self
                            .figures
                            .get(&it.label)
                            .map_or(it.clone(), |earlier| it.after(earlier));
                        self.figures.insert(it.label.clone(), latest);
                    }
                }
            }
            MonitorMessage::Dump(dump) if is_json => self.add_json("dump", json!(dump)),
            MonitorMessage::Dump(dump) => {
                let (when, file) = (
                    clock_time(Clock::start().now()),
                    dump.files.first().map_or("", String::as_str),
                );
                self.text += &(printable(&format!(
                    "{when} {} {}: {}; saved {file}",
                    dump.host, dump.job, dump.text
                )) + "\n");
            }
            MonitorMessage::Notice(notice) => {
                self.warnings.add(notice);
                is_json.then(|| self.add_json("notice", json!(notice)));
            }
            MonitorMessage::Records(..) | MonitorMessage::Tensors { .. } => {}
        }
        Ok(())
    }

    /// The table of ranks that have all left stays on the screen.
    fn flush(&mut self) -> Result<()> {
        let drawn = std::mem::take(&mut self.lines_drawn);
        if drawn > 0 && !self.figures.is_empty() {
            self.print(&format!("\r\x1b[{drawn}A\x1b[J"))?;
        }
        for ((verb, job), ranks) in std::mem::take(&mut self.moves) {
            terminal::line(&printable(&format!(
                "{verb} {} of job {job}",
                RangeSet::from_iter(ranks).labelled("rank")
            )));
        }
        self.warnings.flush();
        let text = std::mem::take(&mut self.text);
        self.print(&text)?;
        if self.figures.is_empty() {
            Ok(())
        } else {
            self.draw()
        }
    }
}
