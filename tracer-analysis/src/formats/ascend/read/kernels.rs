//! The kernel table: `kernel_details.csv`, or msprof's `op_summary_*.csv`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::table::Table;
use crate::formats::ascend::{NO_NUMBER, names};
use crate::formats::import::bytes;
use crate::formats::import::draft::{Draft, Piece, UNKNOWN_DEVICE};
use crate::model::kernels::carries_collective;
use crate::model::{
    Category, Diagnose, Diagnostic, MICROSECOND, MILLISECOND, Name, Names, Notice, NoticeKind, Slice, Time,
    Track, key,
};

const START: [&str; 3] = ["starttimeus", "taskstarttimeus", "taskstarttime"];
const DURATION: [&str; 2] = ["durationus", "taskdurationus"];
const NAME: [&str; 2] = ["name", "opname"];
const ROUNDED: &str = "its start times have been rounded, as a spreadsheet does to numbers of over 15 digits\n\
    Use the file that the profiler wrote, or load that column as text before saving.";
/// Times since 1970 are above this.
const EPOCH_SIZED: Time = 1_000_000_000_000_000_000;

/// `head` is the beginning of a file. An archive has zeros before the first file in it.
pub fn is_kernel_table(head: &str) -> bool {
    let table = Table::open(head.split('\0').next().unwrap_or_default(), &START);
    table.is_some_and(|it| it.column(&DURATION).is_some() && it.column(&NAME).is_some())
}

pub fn read(path: &Path, draft: &mut Draft) -> Result<()> {
    let text = bytes::text_of(path)?;
    let mut table = Table::open(&text, &START).diagnose(|| {
        Diagnostic::new("it is not a trace, nor a table with a column Start Time(us) or Task Start Time(us)")
            .with_advice("Name kernel_details.csv or op_summary_*.csv, or the folder that holds the capture.")
    })?;
    let required = |names: &[&str], shown: &str| {
        table.column(names).diagnose(|| {
            Diagnostic::new(format!("it has no column {shown}"))
                .with_advice("Use the file as the profiler wrote it.")
        })
    };
    let start = required(&START, "Start Time(us)")?;
    let duration = required(&DURATION, "Duration(us)")?;
    let name = required(&NAME, "Name")?;
    let [step, device, stream, core] = [
        &["stepid"][..],
        &["deviceid"],
        &["streamid"],
        &["acceleratorcore", "tasktype"],
    ]
    .map(|it| table.column(it));
    let texts = [
        (key::OP_TYPE, &["type", "optype"][..]),
        (key::OP_STATE, &["opstate"]),
        (key::INPUT_SHAPES, &["inputshapes"]),
    ]
    .map(|(key, names)| (key, table.column(names)));
    let pipes = table.columns(is_pipe_ratio);

    let (mut names, first) = (Names::default(), draft.pieces.len());
    while table.advance()? {
        if table.is_summary(Some(start)) {
            continue;
        }
        let begin = table.time(start)?;
        ensure!(
            begin < EPOCH_SIZED || !table.text(Some(start)).is_some_and(is_shortened),
            ROUNDED
        );
        let (length, core) = (table.time(duration)?, table.name(core));
        ensure!(length >= 0, "line {} has a negative duration", table.line());
        let name = names.get(
            table
                .name(Some(name))
                .with_context(|| format!("line {} has no name", table.line()))?,
        );
        let device = table.whole(device);
        let track = Track::Stream {
            device: device.unwrap_or(UNKNOWN_DEVICE),
            id: table.whole(stream).unwrap_or(NO_NUMBER),
        };
        let mut slice = Slice::new(Category::Kernel, name, track, begin, begin + length);
        let communicates = core.is_some_and(names::is_communicating_core);
        let carries = carries_collective(&slice.name);
        if (names::is_collective(&slice.name) || communicates && table.text(stream).is_none()) && !carries {
            (slice.category, slice.track) = (Category::Collective, Track::Communicator(Name::default()));
            device
                .into_iter()
                .for_each(|device: u32| slice.set(key::DEVICE, device));
        } else {
            core.into_iter()
                .for_each(|core| slice.set(key::KERNEL_TYPE, names.get(names::kernel_type(core))));
            if communicates || carries {
                slice.set(key::IN_COLLECTIVE, true);
            }
            for (key, column) in &texts {
                table
                    .name(*column)
                    .into_iter()
                    .for_each(|it| slice.set(key.clone(), names.get(it.trim_matches('"'))));
            }
            let busiest = pipes
                .iter()
                .filter_map(|it| table.number(Some(*it)))
                .fold(0.0, f64::max);
            if busiest > 0.0 {
                slice.set(key::PIPE_PERMILLE, (1e3 * busiest).round() as i64);
            }
        }
        draft.push(slice, None).step = table.whole(step);
    }

    let starts = || draft.pieces[first..].iter().map(|piece| piece.slice.start);
    ensure!(
        starts().len() > 0,
        Diagnostic::new("it has a header and no rows").with_advice(bytes::COPY_AGAIN)
    );
    ensure!(
        starts().len() < 8 || !starts().all(|it| it > EPOCH_SIZED && it % (10 * MICROSECOND) == 0),
        ROUNDED
    );
    Ok(())
}

/// Whether a number such as `1.73641E+15` has too few digits to tell microseconds.
fn is_shortened(number: &str) -> bool {
    number
        .split_once(['E', 'e'])
        .is_some_and(|(digits, _)| digits.bytes().filter(u8::is_ascii_digit).count() < 12)
}

/// Whether a column's reduced name is that of the share of time for which one of a core's units worked.
pub fn is_pipe_ratio(name: &str) -> bool {
    let unit = name
        .trim_start_matches("aic")
        .trim_start_matches("aiv")
        .strip_suffix("ratio");
    unit.is_some_and(|unit| ["mac", "vec", "scalar", "mte1", "mte2", "mte3", "fixpipe"].contains(&unit))
}

/// The timeline has the times and the links, and the table says more of each kernel. A row goes with the slice of its
/// name that starts nearest to it. Rows that have none are added.
pub fn join(mut draft: Draft, table: Draft) -> Draft {
    let mut by_name: HashMap<Name, Vec<(Time, usize)>> = HashMap::default();
    for (index, Piece { slice, .. }) in draft.pieces.iter().enumerate() {
        if slice.category.is_work()
            || matches!(slice.track, Track::Stream { .. }) && !names::is_collective(&slice.name)
        {
            by_name
                .entry(slice.name.clone())
                .or_default()
                .push((slice.start, index));
        }
    }
    by_name.values_mut().for_each(|slices| slices.sort_unstable());
    let (had_work, mut is_matched, mut added) = (draft.has_work(), vec![false; draft.pieces.len()], 0);
    for row in table.pieces {
        let slices = by_name.get(&row.slice.name).map_or(&[][..], Vec::as_slice);
        let place = slices.partition_point(|(start, _)| *start < row.slice.start);
        let near = slices[place.saturating_sub(2)..slices.len().min(place + 2)]
            .iter()
            .filter(|(_, it)| !is_matched[*it]);
        let nearest = near
            .map(|(start, index)| (start.abs_diff(row.slice.start), *index))
            .min();
        match nearest.filter(|(distance, _)| *distance < MILLISECOND as u64) {
            Some((_, index)) => {
                let piece = &mut draft.pieces[index];
                if row.slice.category == Category::Kernel && matches!(piece.slice.track, Track::Stream { .. })
                {
                    piece.slice.category = Category::Kernel;
                    row.slice
                        .args
                        .into_iter()
                        .for_each(|(key, value)| piece.slice.set(key, value));
                }
                (piece.step, is_matched[index]) = (row.step, true);
            }
            None => {
                draft.pieces.push(row);
                added += 1;
            }
        }
    }
    if had_work && added > 0 {
        let text = format!("{added} rows of the kernel table are not in the timeline, and were added to it");
        draft.notices.push(
            Notice::note(NoticeKind::FilesDiffer, text)
                .with_advice("Check that both files are of one capture."),
        );
    }
    draft
}
