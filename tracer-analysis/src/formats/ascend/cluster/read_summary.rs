//! Reads a summary, which has each rank's times for each step, and the traffic of each link. It has no kernels.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use super::rank_tables::{
    DATABASE_FILE, FOLDER, GROUPS_FILE, MATRIX_FILE, STEPS_FILE, StepRow, TOTAL, Traffic, parse_ends,
};
use super::read_rank::StepColumns;
use crate::analysis::Breakdown;
use crate::formats::ascend::names::is_sample;
use crate::formats::ascend::read::rank_facts::json_ranks;
use crate::formats::ascend::read::unreadable_file;
use crate::formats::content::{
    Content, WhileReading, bad_copy, decode, explain_json_error, read_json, read_text, unpacked_name,
};
use crate::model::{ClusterTotals, ImportedDetails, LinkTotal, Notice, Rank, Time};

/// No time of a step is longer than 30 days, in microseconds.
const MAX_MICROSECONDS: f64 = 30.0 * 86_400.0 * 1e6;

/// One rank of a summary.
pub struct SummarisedRank {
    pub rank: Rank,
    pub steps: Vec<Breakdown>,
}

/// What has been read of a summary.
#[derive(Default)]
struct SummaryReader {
    steps: BTreeMap<u32, BTreeMap<Option<u64>, Breakdown>>,
    /// The ranks of each stage.
    stages: BTreeSet<Vec<u32>>,
    /// The pipeline index of each rank, where the table has that column.
    stated_stages: BTreeMap<u32, u32>,
    /// By sender, receiver and kind of link.
    traffic: BTreeMap<(u32, u32, String), Traffic>,
    steps_with_traffic: BTreeSet<String>,
    highest_rank: u32,
}

/// The summary's main file, if the path is that file, its folder, or the directory above that.
pub fn find_summary(path: &Path) -> Option<PathBuf> {
    let names = [STEPS_FILE, DATABASE_FILE];
    if path.is_file() {
        return (unpacked_name(path) == DATABASE_FILE || is_step_table(path)).then(|| path.into());
    }
    let folders = [path.to_owned(), path.join(FOLDER)];
    let files = folders
        .iter()
        .flat_map(|folder| names.map(|name| folder.join(name)));
    files
        .flat_map(|file| [file.clone(), file.with_added_extension("gz")])
        .find(|file| file.is_file())
}

fn is_step_table(path: &Path) -> bool {
    let Ok(head) = Content::open(path).and_then(|content| content.head()) else {
        return false;
    };
    StepColumns::open(&decode(&head)).is_ok_and(|(table, _)| table.column(&["index"]).is_some())
}

/// Returns the ranks in order, and a notice for each further file that cannot be read.
pub fn read_summary(main_file: &Path) -> Result<(Vec<SummarisedRank>, Vec<Notice>)> {
    let mut reader = SummaryReader::default();
    let mut notices = Vec::new();
    if unpacked_name(main_file) == DATABASE_FILE {
        reader.read_database(main_file).while_reading(main_file)?;
    } else {
        reader.read_steps(main_file).while_reading(main_file)?;
        for name in [GROUPS_FILE, MATRIX_FILE] {
            let path = main_file.with_file_name(name);
            let result = match name {
                _ if !path.exists() => Ok(()),
                GROUPS_FILE => reader.read_groups(&path),
                _ => reader.read_matrix(&path),
            };
            notices.extend(result.while_reading(&path).err().as_ref().map(unreadable_file));
        }
    }
    if reader.steps.is_empty() {
        return Err(bad_copy("it has no row for a rank")).while_reading(main_file);
    }
    Ok((reader.into_ranks(), notices))
}

impl SummaryReader {
    fn read_steps(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path)?;
        let (mut table, columns) = StepColumns::open(&text)?;
        let kind = Some(table.required_column(&["type"], "Type")?);
        let index = Some(table.required_column(&["index"], "Index")?);
        let stage = table.column(&["ppindex"]);
        while table.advance()? {
            match table.text(kind).map(str::to_lowercase).as_deref() {
                Some("rank") => {
                    let mut add_row = || {
                        let rank = table.integer(index).context("its Index is not a rank")?;
                        self.stated_stages
                            .extend(table.integer(stage).map(|stage| (rank, stage)));
                        self.add_step(rank, &columns.read_row(&table)?)
                    };
                    add_row().with_context(|| format!("in line {}", table.line()))?;
                }
                Some("stage") => self.add_stage(table.text(index).unwrap_or_default()),
                _ => ensure!(
                    table.has_summary_label() || table.text(index).is_none(),
                    "the Type in line {} is neither rank nor stage",
                    table.line()
                ),
            }
        }
        Ok(())
    }

    #[cfg(feature = "sqlite")]
    fn read_database(&mut self, path: &Path) -> Result<()> {
        use super::rank_tables::TIME_FIELDS;

        let database = crate::formats::sqlite::Database::open(path)?;
        let fields = format!("step {TIME_FIELDS} type index pp_index");
        database.try_visit("ClusterStepTraceTime", &fields, |row| {
            if row.text(10).as_deref() == Some("stage") {
                self.add_stage(&row.text(11).unwrap_or_default());
                return Ok(());
            }
            let rank = row.integer(11).context("an index is not a rank")?;
            self.stated_stages
                .extend(row.integer(12).map(|stage| (rank, stage)));
            self.add_step(rank, &super::read_database::step_row(&row))
        })?;
        database.visit("CommunicationGroupMapping", "rank_set", |row| {
            self.add_members(numbers_in(&row.text(0).unwrap_or_default()));
        })?;
        let fields = "step hccl_op_name src_rank dst_rank transport_type transit_size transit_time";
        database.visit("ClusterCommunicationMatrix", fields, |row| {
            let text = |index| row.text(index).unwrap_or_default();
            let traffic = Traffic {
                transport: text(4),
                megabytes: row.real(5).unwrap_or(0.0),
                milliseconds: row.real(6).unwrap_or(0.0),
                ..Traffic::default()
            };
            self.add_traffic(&text(0), &text(1), row.integer(2).zip(row.integer(3)), traffic);
        })
    }

    #[cfg(not(feature = "sqlite"))]
    fn read_database(&mut self, _path: &Path) -> Result<()> {
        Err(crate::formats::ascend::no_sqlite::refusal().into())
    }

    fn read_groups(&mut self, path: &Path) -> Result<()> {
        let groups = read_json(path)?;
        let list = |key: &str| groups[key].as_array().into_iter().flatten();
        let described = list("comm_group_parallel_info").map(|group| &group["rank_set"]);
        for members in list("collective").chain(described) {
            self.add_members(json_ranks(members));
        }
        Ok(())
    }

    fn read_matrix(&mut self, path: &Path) -> Result<()> {
        type Operations = IndexMap<String, IndexMap<String, Traffic>>;
        let groups: IndexMap<String, IndexMap<String, Operations>> =
            serde_json::from_str(&read_text(path)?).map_err(explain_json_error)?;
        for (step, operations) in groups.into_values().flatten() {
            for (operation, links) in operations {
                for (ends, traffic) in links {
                    self.add_traffic(&step, &operation, parse_ends(&ends), traffic);
                }
            }
        }
        Ok(())
    }

    fn add_step(&mut self, rank: u32, row: &StepRow) -> Result<()> {
        let step = breakdown_of(row)?;
        let earlier = self.steps.entry(rank).or_default().insert(step.step, step);
        ensure!(earlier.is_none(), "rank {rank} has the same step twice");
        self.add_members([rank]);
        Ok(())
    }

    fn add_stage(&mut self, ranks: &str) {
        let ranks = numbers_in(ranks);
        if !ranks.is_empty() {
            self.stages.insert(ranks);
        }
    }

    fn add_members(&mut self, ranks: impl IntoIterator<Item = u32>) {
        self.highest_rank = ranks.into_iter().fold(self.highest_rank, u32::max);
    }

    fn add_traffic(&mut self, step: &str, operation: &str, ends: Option<(u32, u32)>, traffic: Traffic) {
        let is_repeated = operation.starts_with(TOTAL) || is_sample(operation);
        if let Some((from, to)) = ends.filter(|(from, to)| from != to && !is_repeated) {
            let sum = self.traffic.entry((from, to, traffic.transport)).or_default();
            sum.megabytes += traffic.megabytes.max(0.0);
            sum.milliseconds += traffic.milliseconds.max(0.0);
            self.steps_with_traffic.insert(step.into());
        }
    }

    fn into_ranks(mut self) -> Vec<SummarisedRank> {
        // The database has 0 as every rank's index if it is not known.
        if self.stated_stages.values().all(|stage| *stage == 0) {
            let of_rows = self.stages.iter().zip(0..);
            self.stated_stages = of_rows
                .flat_map(|(ranks, stage)| ranks.iter().map(move |rank| (*rank, stage)))
                .collect();
        }
        let step_count = self.steps_with_traffic.len().max(1) as f64;
        let mut links: BTreeMap<u32, Vec<LinkTotal>> = BTreeMap::new();
        for ((from, to, transport), sum) in self.traffic {
            links.entry(from).or_default().push(LinkTotal {
                to,
                transport,
                bytes: (1e6 * sum.megabytes / step_count).round() as u64,
                transit: (1e3 * (1e3 * sum.milliseconds / step_count).min(MAX_MICROSECONDS)) as Time,
            });
        }
        let summarise = |(rank, steps): (u32, BTreeMap<_, Breakdown>)| SummarisedRank {
            rank: Rank {
                rank,
                world_size: Some(self.highest_rank.saturating_add(1)),
                imported: Some(ImportedDetails {
                    stage: self.stated_stages.get(&rank).copied(),
                    totals: Some(ClusterTotals {
                        links: links.remove(&rank).unwrap_or_default(),
                    }),
                    ..ImportedDetails::default()
                }),
                ..Rank::default()
            },
            steps: steps.into_values().collect(),
        };
        self.steps.into_iter().map(summarise).collect()
    }
}

/// The ranks in such as `(0, 1)`, in order.
fn numbers_in(text: &str) -> Vec<u32> {
    let words = text.split(|character: char| !character.is_ascii_digit());
    let numbers: BTreeSet<u32> = words.filter_map(|word| word.parse().ok()).collect();
    numbers.into_iter().collect()
}

fn breakdown_of(row: &StepRow) -> Result<Breakdown> {
    ensure!(
        row.times
            .iter()
            .flatten()
            .all(|time| time.abs() <= MAX_MICROSECONDS),
        "a time is longer than 30 days"
    );
    // The vendor's differences of sums can be a little below 0.
    let times = row
        .times
        .map(|time| time.map(|microseconds| (1e3 * microseconds.max(0.0)).round() as Time));
    let [
        computing,
        exposed,
        overlapped,
        communication,
        free,
        stage,
        bubble,
        _,
        preparing,
    ] = times;
    let duration: Option<Time> = [computing, exposed, free].into_iter().sum();
    Ok(Breakdown {
        step: row.step.parse().ok(),
        is_inferred: true,
        duration: duration.context("Computing, Communication(Not Overlapped) or Free is missing")?,
        preparing,
        computing,
        communication,
        overlapped,
        exposed_communication: exposed,
        // The vendor counts fused kernels as computing, and copies as free time.
        fused: Some(0),
        copying: Some(0),
        free,
        idle: free,
        stage,
        bubble,
        ..Breakdown::default()
    })
}
