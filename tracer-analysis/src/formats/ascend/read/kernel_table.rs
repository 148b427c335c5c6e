//! Reads the kernel table: `kernel_details.csv`, or msprof's `op_summary_*.csv`.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::csv_table::CsvTable;
use super::cube_columns::CubeColumns;
use super::pipes::{Pipe, PipeUse};
use crate::formats::ascend::kept_columns::join_cells;
use crate::formats::ascend::names;
use crate::formats::ascend::schema::NO_NUMBER;
use crate::formats::content::{bad_copy, read_text};
use crate::formats::draft::{Detail, Draft, DraftSlice, UNKNOWN_DEVICE};
use crate::model::kernels::carries_collective;
use crate::model::{Category, Diagnose, Diagnostic, MICROSECOND, Name, Names, Rank, Slice, Time, Track, key};

const START_KEYS: [&str; 3] = ["starttimeus", "taskstarttimeus", "taskstarttime"];
const DURATION_KEYS: [&str; 2] = ["durationus", "taskdurationus"];
const NAME_KEYS: [&str; 2] = ["name", "opname"];
/// The model has what these columns say, so an export writes them anew.
const MODELLED_KEYS: [&str; 10] = [
    "stepid",
    "deviceid",
    "streamid",
    "type",
    "optype",
    "opstate",
    "acceleratorcore",
    "tasktype",
    "taskwaittimeus",
    "waittimeus",
];

/// A time that counts from 1970 is above this.
const MIN_EPOCH_TIME: Time = 1_000_000_000_000_000_000;
/// A spreadsheet keeps 15 digits, so it rounds such a time to a multiple of this.
const SPREADSHEET_RESOLUTION: Time = 10 * MICROSECOND;
/// With fewer rows, all times may be such multiples by chance.
const MIN_ROWS_TO_DETECT_ROUNDING: usize = 8;
/// A time in scientific notation with fewer digits than this has been rounded.
const MIN_SIGNIFICANT_DIGITS: usize = 12;

/// Where a table has each of the columns that are read.
struct KernelColumns {
    start: usize,
    duration: usize,
    name: usize,
    step: Option<usize>,
    device: Option<usize>,
    stream: Option<usize>,
    core: Option<usize>,
    /// The columns that become arguments as they are, each with the argument's key.
    texts: [(Name, Option<usize>); 3],
    blocks: Option<usize>,
    pipe_ratios: Vec<(usize, Pipe)>,
}

/// Whether a file that begins with `head` is a kernel table.
pub fn is_kernel_table(head: &str) -> bool {
    // An archive has zeros before the first file in it, which must not be taken for the archive's own content.
    let text = head.split('\0').next().unwrap_or_default();
    CsvTable::open(text, &START_KEYS)
        .is_some_and(|table| table.column(&DURATION_KEYS).is_some() && table.column(&NAME_KEYS).is_some())
}

/// Adds a slice to the draft for each row.
pub fn read(path: &Path, detail: Detail, draft: &mut Draft) -> Result<()> {
    read_from_text(&read_text(path)?, detail, draft)
}

/// Like [`read`], for a table that is in memory.
pub(super) fn read_from_text(text: &str, detail: Detail, draft: &mut Draft) -> Result<()> {
    read_rows(&mut open(text)?, detail, &mut draft.rank, |row, _| {
        draft.slices.push(row)
    })
}

pub(super) fn open(text: &str) -> Result<CsvTable<'_>> {
    CsvTable::open(text, &START_KEYS).diagnose(|| {
        Diagnostic::new("it is not a trace, nor a table with a column Start Time(us) or Task Start Time(us)")
            .with_advice("Name kernel_details.csv or op_summary_*.csv, or the folder that holds the capture.")
    })
}

/// Gives `take` each row, with its text. What the table says about the rank goes to `rank`.
pub(super) fn read_rows<'a>(
    table: &mut CsvTable<'a>,
    detail: Detail,
    rank: &mut Rank,
    mut take: impl FnMut(DraftSlice, &'a str),
) -> Result<()> {
    let columns = KernelColumns::find(table)?;
    let cube_columns = CubeColumns::find(table);
    let kept_columns = kept_columns(table, detail);
    rank.imported.get_or_insert_default().table_columns = kept_columns
        .iter()
        .map(|column| table.name_of(*column).into())
        .collect();

    let mut names = Names::default();
    let mut row_count = 0;
    let mut do_all_look_rounded = true;
    while table.advance()? {
        // A kernel may be called Sum too, but it has a start time.
        if table.has_summary_label() && table.time(columns.start).is_err() {
            continue;
        }
        let mut slice = columns.read_row(table, &mut names)?;
        cube_columns.read_row(table, &mut slice, &mut rank.chip);
        if !kept_columns.is_empty() {
            let cells = kept_columns.iter().map(|column| table.plain_cell(*column));
            slice.set(key::TABLE_CELLS, join_cells(cells));
        }
        row_count += 1;
        do_all_look_rounded &= slice.start > MIN_EPOCH_TIME && slice.start % SPREADSHEET_RESOLUTION == 0;
        let row = DraftSlice {
            slice,
            step: table.integer(columns.step),
            origin: None,
            link: None,
        };
        take(row, table.row_text());
    }

    ensure!(row_count > 0, bad_copy("it has a header and no rows"));
    ensure!(
        row_count < MIN_ROWS_TO_DETECT_ROUNDING || !do_all_look_rounded,
        rounded_times()
    );
    Ok(())
}

fn kept_columns(table: &CsvTable, detail: Detail) -> Vec<usize> {
    let modelled = [&START_KEYS[..], &DURATION_KEYS, &NAME_KEYS, &MODELLED_KEYS].concat();
    let is_kept = |key: &str| detail == Detail::Everything && !key.is_empty() && !modelled.contains(&key);
    let columns = table.columns(|key| is_kept(key).then_some(()));
    columns.into_iter().map(|(column, ())| column).collect()
}

impl KernelColumns {
    fn find(table: &CsvTable) -> Result<Self> {
        Ok(Self {
            start: table.required_column(&START_KEYS, "Start Time(us)")?,
            duration: table.required_column(&DURATION_KEYS, "Duration(us)")?,
            name: table.required_column(&NAME_KEYS, "Name")?,
            step: table.column(&["stepid"]),
            device: table.column(&["deviceid"]),
            stream: table.column(&["streamid"]),
            core: table.column(&["acceleratorcore", "tasktype"]),
            texts: [
                (key::OP_TYPE, table.column(&["type", "optype"])),
                (key::OP_STATE, table.column(&["opstate"])),
                (key::INPUT_SHAPES, table.column(&["inputshapes"])),
            ],
            blocks: table.column(&["blockdim", "blocknum"]),
            pipe_ratios: table.columns(Pipe::of_column),
        })
    }

    /// Reads the table's current row as a kernel or a collective.
    fn read_row(&self, table: &CsvTable, names: &mut Names) -> Result<Slice> {
        let start = table.time(self.start)?;
        let is_rounded =
            start >= MIN_EPOCH_TIME && table.text(Some(self.start)).is_some_and(has_too_few_digits);
        ensure!(!is_rounded, rounded_times());
        let duration = table.time(self.duration)?;
        ensure!(duration >= 0, "line {} has a negative duration", table.line());
        let name = table
            .name(Some(self.name))
            .with_context(|| format!("line {} has no name", table.line()))?;
        let device: Option<u32> = table.integer(self.device);
        let stream = Track::Stream {
            device: device.unwrap_or(UNKNOWN_DEVICE),
            id: table.integer(self.stream).unwrap_or(NO_NUMBER),
        };
        let mut slice = Slice::new(Category::Kernel, names.get(name), stream, start, start + duration);

        let core = table.name(self.core);
        let is_communicating = core.is_some_and(names::is_communicating_core);
        let is_collectives_kernel = carries_collective(name);
        let looks_like_collective =
            names::is_collective(name) || (is_communicating && table.text(self.stream).is_none());
        if looks_like_collective && !is_collectives_kernel {
            slice.category = Category::Collective;
            slice.track = Track::Communicator(Name::default());
            if let Some(device) = device {
                slice.set(key::DEVICE, device);
            }
            return Ok(slice);
        }

        if let Some(core) = core {
            slice.set(key::KERNEL_TYPE, names.get(names::kernel_type(core)));
        }
        if is_communicating || is_collectives_kernel {
            slice.set(key::IN_COLLECTIVE, true);
        }
        self.add_kernel_details(table, &mut slice, names);
        Ok(slice)
    }

    fn add_kernel_details(&self, table: &CsvTable, kernel: &mut Slice, names: &mut Names) {
        for (key, column) in &self.texts {
            if let Some(text) = table.name(*column) {
                kernel.set(key.clone(), names.get(text.trim_matches('"')));
            }
        }
        if let Some(blocks) = table.integer::<u32>(self.blocks).filter(|blocks| *blocks > 0) {
            kernel.set(key::BLOCK_DIM, blocks);
        }
        let mut pipes = PipeUse::default();
        for (column, pipe) in &self.pipe_ratios {
            pipes.add(*pipe, table.number(Some(*column)).unwrap_or(0.0));
        }
        let op_type = kernel.text(key::OP_TYPE).cloned().unwrap_or_default();
        pipes.describe(&op_type, &mut kernel.args);
    }
}

/// Whether a number such as `1.73641E+15` has too few digits to give microseconds.
fn has_too_few_digits(number: &str) -> bool {
    number.split_once(['E', 'e']).is_some_and(|(mantissa, _)| {
        mantissa.bytes().filter(u8::is_ascii_digit).count() < MIN_SIGNIFICANT_DIGITS
    })
}

fn rounded_times() -> Diagnostic {
    Diagnostic::new("its start times have been rounded, as a spreadsheet does to numbers of over 15 digits")
        .with_advice("Use the file that the profiler wrote, or load that column as text before saving.")
}
