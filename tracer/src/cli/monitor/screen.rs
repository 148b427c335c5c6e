//! A monitor's standard output and standard error.
//!
//! The screen is an exporter like any other, because a terminal or a pipe can stall too.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc::Sender;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use terminal_size::{Height, Width, terminal_size};
use tracer_analysis::model::metrics::{Dump, Interval, MonitorMessage, RankLabel, RankMetrics};
use tracer_analysis::model::text::{printable, shorten};
use tracer_analysis::model::{RangeSet, Time};
use tracer_analysis::render::monitor::{MEMORY_GROWS, STRAGGLER, clock_time, log_line, table};

use crate::cli::terminal;
use crate::cli::warnings::Warnings;
use crate::exporters::Exporter;
use crate::os::Clock;
use crate::worker::monitor::MonitorCommand;

/// The most lines that the table has besides those of the ranks.
const MAX_OTHER_LINES: usize = 19;
/// However low the terminal is, the table is made with room for this many ranks.
const MIN_RANKS_IN_TABLE: usize = 8;
const DEFAULT_TERMINAL_SIZE: (Width, Height) = (Width(80), Height(24));
const BOLD_YELLOW: &str = "\x1b[1;33m";
const RESET_COLOUR: &str = "\x1b[0m";

/// How a monitor shows its metrics on standard output.
#[derive(Clone, Copy, PartialEq)]
pub enum ScreenFormat {
    /// A table that is redrawn in place, below the other output.
    Table,
    /// A line of text for each rank and interval.
    Lines,
    /// A line of JSON for each message.
    Json,
}

/// The exporter to standard output and standard error. It prints only when it is flushed.
pub struct Screen {
    format: ScreenFormat,
    commands: Sender<MonitorCommand>,
    warnings: Warnings,
    /// The ranks that have joined and left since the last flush, by job, so that a job's ranks share one line.
    joined: BTreeMap<String, Vec<u64>>,
    left: BTreeMap<String, Vec<u64>>,
    /// The lines that wait for standard output.
    lines: Vec<String>,
    /// What the table shows. It stays empty in the other formats.
    newest_metrics: BTreeMap<RankLabel, RankMetrics>,
    interval_end: Time,
    interval_length: Time,
    /// The height of the table that is on the screen.
    lines_drawn: usize,
}

impl Screen {
    /// `commands` is for stopping the monitor when nobody reads its output any more.
    pub fn new(format: ScreenFormat, commands: Sender<MonitorCommand>) -> Self {
        let mut warnings = Warnings::default();
        warnings.names_ranks = true;
        Self {
            format,
            commands,
            warnings,
            joined: BTreeMap::new(),
            left: BTreeMap::new(),
            lines: Vec::new(),
            newest_metrics: BTreeMap::new(),
            interval_end: 0,
            interval_length: 0,
            lines_drawn: 0,
        }
    }

    /// Adds nothing unless the format is JSON.
    fn add_json_line(&mut self, event: &str, fields: &impl Serialize) {
        if self.format == ScreenFormat::Json {
            let mut line = json!(fields);
            line["event"] = event.into();
            self.lines.push(line.to_string());
        }
    }

    fn on_interval(&mut self, interval: &Interval) {
        match self.format {
            ScreenFormat::Json => self.add_json_line("interval", interval),
            ScreenFormat::Lines => {
                self.lines.extend(
                    interval
                        .ranks
                        .iter()
                        .map(|metrics| log_line(metrics, interval.end_ns)),
                );
            }
            ScreenFormat::Table => {
                self.interval_end = interval.end_ns;
                self.interval_length = interval.end_ns - interval.start_ns;
                for metrics in &interval.ranks {
                    let earlier = self.newest_metrics.get(&metrics.label);
                    let newest = earlier.map_or_else(|| metrics.clone(), |earlier| metrics.after(earlier));
                    self.newest_metrics.insert(metrics.label.clone(), newest);
                }
            }
        }
    }

    /// A reader that has gone away ends the monitor, as it would end `top`.
    fn print(&self, text: &str) -> Result<()> {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                let _ = self.commands.send(MonitorCommand::Stop);
                Ok(())
            }
            outcome => Ok(outcome?),
        }
    }

    /// Once all ranks have left, their last table stays on the screen.
    fn erase_table(&mut self) -> Result<()> {
        let height = std::mem::take(&mut self.lines_drawn);
        if height > 0 && !self.newest_metrics.is_empty() {
            // Moves the cursor up to the table's first line, and clears the screen from there.
            self.print(&format!("\r\x1b[{height}A\x1b[J"))?;
        }
        Ok(())
    }

    fn draw_table(&mut self) -> Result<()> {
        let (Width(width), Height(height)) = terminal_size().unwrap_or(DEFAULT_TERMINAL_SIZE);
        let height = usize::from(height);
        let title = format!(
            "{}, the last {:.1} s. Ctrl-C ends it.",
            clock_time(self.interval_end),
            self.interval_length as f64 / 1e9
        );
        let ranks: Vec<&RankMetrics> = self.newest_metrics.values().collect();
        let max_ranks = height.saturating_sub(MAX_OTHER_LINES).max(MIN_RANKS_IN_TABLE);
        let mut lines = vec![title];
        lines.extend(table(&ranks, self.interval_end, max_ranks));
        // A table that scrolls or wraps could not be erased.
        lines.truncate(height.max(2) - 1);
        self.lines_drawn = lines.len();

        let uses_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let mut text = String::new();
        for line in &lines {
            let line = shorten(line, width.into());
            if uses_colour && (line.ends_with(STRAGGLER) || line.ends_with(MEMORY_GROWS)) {
                text += &format!("{BOLD_YELLOW}{line}{RESET_COLOUR}\n");
            } else {
                text += &format!("{line}\n");
            }
        }
        self.print(&text)
    }
}

impl Exporter for Screen {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Joined(label) => {
                self.joined
                    .entry(label.job.clone())
                    .or_default()
                    .push(label.rank.into());
                self.newest_metrics.remove(label);
                self.add_json_line("joined", label);
            }
            MonitorMessage::Left(label) => {
                self.left
                    .entry(label.job.clone())
                    .or_default()
                    .push(label.rank.into());
                self.newest_metrics.remove(label);
                self.add_json_line("left", label);
            }
            MonitorMessage::Interval(interval) => self.on_interval(interval),
            MonitorMessage::Dump(dump) if self.format == ScreenFormat::Json => {
                self.add_json_line("dump", dump)
            }
            MonitorMessage::Dump(dump) => self.lines.push(dump_line(dump)),
            MonitorMessage::Notice(notice) => {
                self.warnings.add(notice);
                self.add_json_line("notice", notice);
            }
            MonitorMessage::Records(..) | MonitorMessage::Tensors { .. } => {}
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.erase_table()?;
        announce_ranks("Monitoring", std::mem::take(&mut self.joined));
        announce_ranks("No longer monitoring", std::mem::take(&mut self.left));
        self.warnings.flush();
        let text: String = self.lines.drain(..).map(|line| line + "\n").collect();
        self.print(&text)?;
        if !self.newest_metrics.is_empty() {
            self.draw_table()?;
        }
        Ok(())
    }

    fn buffered_items(&self) -> u64 {
        self.lines.len() as u64
    }
}

fn announce_ranks(verb: &str, ranks_by_job: BTreeMap<String, Vec<u64>>) {
    for (job, ranks) in ranks_by_job {
        let ranks = RangeSet::from_iter(ranks).labelled("rank");
        terminal::line(&printable(&format!("{verb} {ranks} of job {job}")));
    }
}

fn dump_line(dump: &Dump) -> String {
    let time = clock_time(Clock::start().now());
    let file = dump.files.first().map_or("", String::as_str);
    printable(&format!(
        "{time} {} {}: {}; saved {file}",
        dump.host, dump.job, dump.text
    ))
}
