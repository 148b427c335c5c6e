//! Reads the loss from the end of a job's console.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use walkdir::WalkDir;

use super::fields::{captured, captured_rank, regex};
use super::file_kind::is_log_name;
use crate::model::loss::{LossQuantity, LossSeries, LossValue};

/// This much of a console's end is read.
const TAIL_BYTES: u64 = 2 << 20;
/// Only the start of a longer line is read.
const MAX_LINE_BYTES: usize = 8 << 10;
/// A series has ended if this many lines with other values follow it, for each series of the console.
const MAX_LATER_LINES: usize = 200;

/// The names of the loss that training minimises. The others, such as `image_loss`, can be NaN in a healthy job.
#[rustfmt::skip]
const LOSS_NAMES: [&str; 12] = [
    "loss", "train_loss", "training_loss", "train/loss", "total_loss", "lm_loss", "ce_loss", "avg_loss", "mean_loss",
    "step_loss", "reduced_train_loss", "actor/loss",
];
/// After one of these words, `loss` is another loss.
#[rustfmt::skip]
const OTHER_LOSSES: [&str; 12] = [
    "val", "valid", "validation", "eval", "evaluation", "test", "best", "min", "max", "aux", "balancing", "packet",
];

/// What one console has shown so far.
#[derive(Default)]
struct Console {
    series: BTreeMap<(Option<u32>, LossQuantity), Series>,
    line_count: usize,
}

#[derive(Default)]
struct Series {
    values: Vec<LossValue>,
    last_line: usize,
}

/// Whether a file may be a console. CANN's own logs have no loss.
pub fn may_be_console(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    is_log_name(&name) && !name.starts_with("plog-") && !name.starts_with("device-")
}

/// The series in a file, or in the consoles of a folder. A file that cannot be read has none.
pub fn read_losses_at(root: &Path) -> Vec<LossSeries> {
    let mut all = Vec::new();
    for entry in WalkDir::new(root).follow_links(true).into_iter().flatten() {
        let path = entry.path();
        if entry.file_type().is_file() && (entry.depth() == 0 || may_be_console(path)) {
            let series = File::open(path).and_then(|file| read_losses(path, file));
            all.extend(series.unwrap_or_default());
        }
    }
    all
}

/// The series that go on until the end of a console.
pub fn read_losses(path: &Path, mut file: impl Read + Seek) -> io::Result<Vec<LossSeries>> {
    let length = file.seek(SeekFrom::End(0))?;
    file.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;

    let text = String::from_utf8_lossy(&bytes);
    let mut console = Console::default();
    for line in text.split(['\n', '\r']) {
        let line = &line[..line.floor_char_boundary(MAX_LINE_BYTES)];
        if regex!(r"(?i-u)loss|grad(?:ient)?[_ ]?norm|nan iterations").is_match(line) {
            console.read_line(&regex!(r"(?:\x1b|\\u001b)\[[\d;]*m|\\").replace_all(line, ""));
        }
    }
    let oldest_line = console
        .line_count
        .saturating_sub(MAX_LATER_LINES * console.series.len());
    let current = console
        .series
        .into_iter()
        .filter(|(_, series)| series.last_line >= oldest_line);
    let all = current.map(|((rank, quantity), series)| LossSeries {
        file: path.to_string_lossy().into(),
        rank,
        quantity,
        values: series.values,
    });
    Ok(all.collect())
}

impl Console {
    fn read_line(&mut self, line: &str) {
        let values = values_in(line);
        if values.is_empty() {
            return;
        }
        self.line_count += 1;
        let step =
            regex!(r#"(?i-u)(?:\b|global_)(?:step|iteration|iter)s?["':=\[ ]{1,12}(\d+)|\b(\d+)/\d+ \["#)
                .captures(line);
        let step = step.and_then(|step| captured(step.get(1).or(step.get(2))));
        let rank = regex!(r"(?i-u)\brank[ =:]{0,2}(\d+)").captures(line);
        let rank = rank.and_then(|rank| captured_rank(rank.get(1)));
        for (quantity, value) in values {
            let series = self.series.entry((rank, quantity)).or_default();
            series.add(LossValue { step, value });
            series.last_line = self.line_count;
        }
    }
}

impl Series {
    fn add(&mut self, new: LossValue) {
        if let Some(last) = self.values.last() {
            // A progress bar draws the same step again and again.
            if new.step.is_some() && new.step == last.step && new.value.total_cmp(&last.value).is_eq() {
                return;
            }
            // A job that has been restarted writes on in the same file. Ranks may be one step apart.
            if new
                .step
                .zip(last.step)
                .is_some_and(|(new, last)| new.saturating_add(1) < last)
            {
                self.values.clear();
            }
        }
        self.values.push(new);
    }
}

/// The first value of each quantity in a line.
fn values_in(line: &str) -> BTreeMap<LossQuantity, f64> {
    let named_value = regex!(
        r#"(?xi-u)
        (?:\b([a-z]+)\x20)? ([\w/]*loss | [\w/]*grad(?:ient)?[_\x20]?norm)
        ["']? (?:\s*[:=]\s*|\x20+) ["'\[(]* (?:tensor\(\[?|np\.float\d\d\()?
        ([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)? | nan\b | inf(?:inity)?\b))"#
    );
    let mut values = BTreeMap::new();
    for found in named_value.captures_iter(line) {
        let word_before = found.get(1).map_or("", |word| word.as_str()).to_ascii_lowercase();
        let name = found[2].to_ascii_lowercase();
        let quantity = match name.as_str() {
            _ if OTHER_LOSSES.contains(&word_before.as_str()) || name.contains("max_") => continue,
            name if LOSS_NAMES.contains(&name) => LossQuantity::Loss,
            name if name.ends_with("pg_loss") => LossQuantity::PolicyLoss,
            name if name.ends_with("norm") => LossQuantity::GradientNorm,
            _ => continue,
        };
        if let Ok(value) = found[3].parse() {
            values.entry(quantity).or_insert(value);
        }
    }
    // Megatron leaves out a loss that is NaN, and counts it.
    if regex!(r"number of nan iterations: +[1-9]").is_match(line) {
        values.entry(LossQuantity::Loss).or_insert(f64::NAN);
    }
    values
}
