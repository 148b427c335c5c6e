//! The SQLite export of Ascend PyTorch Profiler, MindSpore, msprof or msMonitor. Versions differ in their tables and
//! columns, so one that is absent reads as null.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, Row};
use tempfile::NamedTempFile;

use super::kernels::is_pipe_ratio;
use super::{sidecars, timeline};
use crate::formats::ascend::{NO_NUMBER, names};
use crate::formats::import::Detail;
use crate::formats::import::bytes::{COPY_AGAIN, Content};
use crate::formats::import::draft::{self, Draft, Link, Step, UNKNOWN_DEVICE};
use crate::model::kernels::carries_collective;
use crate::model::{Category, Diagnostic, Name, Slice, Track, key, name};

pub struct Database {
    connection: Connection,
    _unpacked: Option<NamedTempFile>,
}

pub struct Cells<'a>(&'a Row<'a>);

impl Cells<'_> {
    /// Some times are stored as text.
    pub fn number<T: TryFrom<i64>>(&self, index: usize) -> Option<T> {
        match self.0.get_ref(index).ok()? {
            ValueRef::Integer(number) => number,
            ValueRef::Real(number) => number as i64,
            other => other.as_str().ok()?.trim().parse().ok()?,
        }
        .try_into()
        .ok()
    }

    pub fn real(&self, index: usize) -> Option<f64> {
        self.0
            .get(index)
            .ok()
            .or_else(|| self.text(index)?.trim().parse().ok())
    }

    pub fn text(&self, index: usize) -> Option<String> {
        match self.0.get_ref(index).ok()? {
            ValueRef::Integer(number) => Some(number.to_string()),
            other => Some(String::from_utf8_lossy(other.as_bytes().ok()?).into_owned()),
        }
    }

    /// The first two cells are its start and end.
    fn slice(&self, category: Category, name: Option<Name>, track: Track) -> Result<Slice> {
        let start = self.number(0).context("a row has no start time")?;
        Ok(Slice::new(
            category,
            name.unwrap_or(name!("(unnamed)")),
            track,
            start,
            self.number(1).unwrap_or(start),
        ))
    }

    /// Its upper half is the process.
    fn thread(&self, index: usize) -> Track {
        draft::thread(self.number::<i64>(index).unwrap_or(0) as u32)
    }
}

impl Database {
    /// Leaves no file beside it, unless it has a log that must be read too.
    pub fn open(path: &Path) -> Result<Self> {
        let content = Content::open(path)?;
        let mut unpacked = content.is_gzipped.then(NamedTempFile::new).transpose()?;
        unpacked.iter_mut().try_for_each(|file| content.copy_to(file))?;
        let path = std::path::absolute(unpacked.as_ref().map_or(path, NamedTempFile::path))?;
        let mut uri = String::from("file:");
        path.as_os_str()
            .as_encoded_bytes()
            .iter()
            .try_for_each(|byte| match byte {
                b'/' => uri.write_char('/'),
                _ => write!(uri, "%{byte:02x}"),
            })?;
        let mut log = path.into_os_string();
        log.push("-wal");
        uri += if Path::new(&log).metadata().is_ok_and(|log| log.len() > 0) {
            "?mode=ro"
        } else {
            "?immutable=1"
        };
        let connection =
            Connection::open_with_flags(uri, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)?;
        // A view could make a plain query run for ever.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        Ok(Self {
            connection,
            _unpacked: unpacked,
        })
    }

    /// `columns` are separated by spaces.
    pub fn each(&self, table: &str, columns: &str, mut visit: impl FnMut(Cells) -> Result<()>) -> Result<()> {
        let damaged = |error| {
            anyhow::anyhow!(
                Diagnostic::new(format!("it is cut off or damaged: {error}")).with_advice(COPY_AGAIN)
            )
        };
        let mut listing = self
            .connection
            .prepare("SELECT name FROM pragma_table_info(?)")
            .map_err(damaged)?;
        let present: Vec<String> = listing
            .query_map([table], |row| row.get(0))
            .and_then(Iterator::collect)
            .map_err(damaged)?;
        if present.is_empty() {
            return Ok(());
        }
        let cell = |column| {
            if present.iter().any(|it| it.eq_ignore_ascii_case(column)) {
                column
            } else {
                "NULL"
            }
        };
        let query = format!(
            "SELECT {} FROM {table}",
            columns.split(' ').map(cell).collect::<Vec<_>>().join(",")
        );
        let mut statement = self.connection.prepare(&query).map_err(damaged)?;
        let mut rows = statement.query([]).map_err(damaged)?;
        while let Some(row) = rows.next().map_err(damaged)? {
            visit(Cells(row)).with_context(|| format!("in its table {table}"))?;
        }
        Ok(())
    }

    /// The same for what cannot fail.
    pub fn visit(&self, table: &str, columns: &str, mut visit: impl FnMut(Cells)) -> Result<()> {
        self.each(table, columns, |cells| {
            visit(cells);
            Ok(())
        })
    }

    fn words(&self, table: &str, columns: &str) -> Result<Words> {
        let mut words = HashMap::default();
        self.visit(table, columns, |it| {
            words.extend(it.number::<i64>(0).zip(it.text(1).map(Name::from)))
        })?;
        Ok(Words(words))
    }
}

struct Words(HashMap<i64, Name>);

impl Words {
    fn get(&self, cells: &Cells, index: usize) -> Option<Name> {
        self.0
            .get(&cells.number(index)?)
            .filter(|word| names::known(word).is_some())
            .cloned()
    }
}

/// What our own export says of its steps, each under the id of its first work. Other databases have none.
///
/// A launch can be made after the end of the step that asked for it, so times alone would misplace its work.
struct OwnSteps(Vec<(i64, Step)>);

impl OwnSteps {
    fn read(database: &Database) -> Result<Self> {
        let mut steps = Vec::new();
        database.visit("NPU_TRACE_STEP", "firstWorkId id partial missing", |it| {
            let (partial, missing) = (it.number(2) == Some(1), it.number(3).unwrap_or(0));
            let step = Step {
                number: it.number(1),
                partial,
                missing,
                ..Step::default()
            };
            steps.extend(it.number::<i64>(0).map(|first| (first, step)));
        })?;
        steps.sort_by_key(|(first, _)| *first);
        Ok(Self(steps))
    }

    fn of_work(&self, id: Option<i64>) -> Option<u64> {
        self.0[..self.0.partition_point(|(first, _)| Some(*first) <= id)]
            .last()?
            .1
            .number
    }

    fn complete(&self, steps: &mut [Step]) {
        let by_number: HashMap<_, _> = self.0.iter().map(|(_, step)| (step.number, step)).collect();
        for step in steps {
            if let Some(own) = by_number.get(&step.number) {
                (step.partial, step.missing) = (own.partial, own.missing);
            }
        }
    }
}

pub fn is_capture_database(path: &Path) -> bool {
    let has_table =
        |name| Database::open(path).is_ok_and(|it| it.connection.table_exists(None, name) == Ok(true));
    // A monitor's may lie beside the captures.
    has_table("STRING_IDS") && has_table("TASK") && !has_table("INTERVAL_KINDS")
}

pub fn read(path: &Path, detail: Detail, draft: &mut Draft) -> Result<()> {
    let database = Database::open(path)?;
    let words = database.words("STRING_IDS", "id value")?;
    ensure!(
        !words.0.is_empty(),
        Diagnostic::new("it has no table STRING_IDS with names in it").with_advice(
            "Name ascend_pytorch_profiler_N.db, or the folder that holds the capture. \
         msMonitor writes its names only when it is stopped."
        )
    );
    let own = OwnSteps::read(&database)?;
    read_device(&database, &words, &own, draft)?;
    read_host(&database, &words, detail, draft)?;
    own.complete(&mut draft.steps);
    read_facts(&database, draft)
}

fn read_device(database: &Database, words: &Words, own: &OwnSteps, draft: &mut Draft) -> Result<()> {
    let mut kernels: HashMap<i64, Slice> = HashMap::default();
    database.visit(
        "COMPUTE_TASK_INFO",
        "globalTaskId name taskType opType opState inputShapes",
        |it| {
            let name = words.get(&it, 1).unwrap_or(name!("(unnamed)"));
            let mut slice = Slice::new(Category::Kernel, name, Track::Health, 0, 0);
            let core = words.get(&it, 2);
            core.iter()
                .for_each(|core| slice.set(key::KERNEL_TYPE, Name::new(names::kernel_type(core))));
            for (key, index) in [(key::OP_TYPE, 3), (key::OP_STATE, 4), (key::INPUT_SHAPES, 5)] {
                words
                    .get(&it, index)
                    .into_iter()
                    .for_each(|word| slice.set(key.clone(), Name::new(word.trim_matches('"'))));
            }
            if carries_collective(&slice.name) || core.is_some_and(|it| names::is_communicating_core(&it)) {
                slice.set(key::IN_COLLECTIVE, true);
            }
            kernels.extend(it.number::<i64>(0).map(|id| (id, slice)));
        },
    )?;
    let is_pipe = |name: &Name| name.ends_with("ratio") && is_pipe_ratio(&name.replace('_', ""));
    database.visit("TASK_PMU_INFO", "globalTaskId name value", |it| {
        let ratio = it
            .real(2)
            .filter(|ratio| *ratio > 0.0 && words.get(&it, 1).as_ref().is_some_and(is_pipe));
        if let Some((ratio, kernel)) = ratio.zip(it.number(0).and_then(|id| kernels.get_mut(&id))) {
            kernel.set(
                key::PIPE_PERMILLE,
                kernel
                    .number(key::PIPE_PERMILLE)
                    .unwrap_or(0)
                    .max((1e3 * ratio).round() as i64),
            );
        }
    })?;

    let mut devices = HashMap::default();
    database.each(
        "TASK",
        "startNs endNs deviceId streamId connectionId globalTaskId taskType",
        |it| {
            let device = it.number(2).unwrap_or(UNKNOWN_DEVICE);
            let track = Track::Stream {
                device,
                id: it.number(3).unwrap_or(NO_NUMBER),
            };
            let mut slice = it.slice(Category::Task, words.get(&it, 6), track)?;
            if let Some(kernel) = it.number(5).and_then(|id| kernels.get(&id)) {
                (slice.category, slice.name, slice.args) =
                    (Category::Kernel, kernel.name.clone(), kernel.args.clone());
            }
            let connection = it.number::<i64>(4);
            devices.extend([connection, None].map(|key| (key, device)));
            let is_linked = slice.category == Category::Kernel || &*slice.name == "MEMCPY_ASYNC";
            draft
                .push(slice, connection.filter(|_| is_linked).map(Link::Launched))
                .step = own.of_work(it.number(5));
            Ok(())
        },
    )?;

    let types = database.words("ENUM_HCCL_DATA_TYPE", "id name")?;
    database.each(
        "COMMUNICATION_OP",
        "startNs endNs opName groupName connectionId dataType count algType deviceId opId",
        |it| {
            let track = Track::Communicator(words.get(&it, 3).unwrap_or_default());
            let mut slice = it.slice(Category::Collective, words.get(&it, 2), track)?;
            names::set_size(&mut slice, types.get(&it, 5).as_deref(), it.number(6));
            words
                .get(&it, 7)
                .into_iter()
                .for_each(|algorithm| slice.set(key::ALGORITHM, algorithm));
            let device = it
                .number(8)
                .or(devices.get(&it.number(4)).or(devices.get(&None)).copied());
            device
                .into_iter()
                .for_each(|device: u32| slice.set(key::DEVICE, device));
            draft.push(slice, it.number(4).map(Link::Launched)).step = own.of_work(it.number(9));
            Ok(())
        },
    )
}

fn read_host(database: &Database, words: &Words, detail: Detail, draft: &mut Draft) -> Result<()> {
    const QUEUE: i64 = 50002;
    const PYTHON: i64 = 50003;
    const MARKER: i64 = 50004;
    database.each("CANN_API", "startNs endNs name globalTid connectionId", |it| {
        draft.rank.pid = it.number::<i64>(3).map_or(0, |both| (both >> 32) as u32);
        draft.push(
            it.slice(Category::Api, words.get(&it, 2), it.thread(3))?,
            it.number(4).map(Link::Launch),
        );
        Ok(())
    })?;
    let mut connections: HashMap<i64, i64> = HashMap::default();
    database.visit("CONNECTION_IDS", "id connectionId", |it| {
        connections.extend(it.number::<i64>(0).zip(it.number::<i64>(1)))
    })?;
    database.each(
        "PYTORCH_API",
        "startNs endNs name globalTid connectionId type inputShapes",
        |it| {
            let category = match it.number(5) {
                Some(PYTHON) => Category::Python,
                Some(MARKER) => Category::Marker,
                _ => Category::Framework,
            };
            let mut slice = it.slice(category, words.get(&it, 2), it.thread(3))?;
            if let Some(shapes) = words.get(&it, 6).filter(|_| detail == Detail::Everything) {
                slice.set(key::INPUT_SHAPES, shapes);
            }
            let link = if slice.name.starts_with("Dequeue") {
                Link::Dequeue
            } else {
                Link::Enqueue
            };
            let id = it
                .number(4)
                .filter(|_| it.number(5) == Some(QUEUE))
                .and_then(|id| connections.get(&id));
            draft.push(slice, id.copied().map(link));
            Ok(())
        },
    )?;
    database.each("MSTX_EVENTS", "startNs endNs message globalTid", |it| {
        draft.push(it.slice(Category::Marker, words.get(&it, 2), it.thread(3))?, None);
        Ok(())
    })?;
    database.each("GC_RECORD", "startNs endNs globalTid", |it| {
        draft.push(it.slice(Category::Python, Some(name!("GC")), it.thread(2))?, None);
        Ok(())
    })?;
    database.each("STEP_TIME", "startNs endNs id", |it| {
        let Slice { start, end, .. } = it.slice(Category::Framework, None, Track::Health)?;
        draft.steps.push(Step {
            number: it.number(2),
            start,
            end,
            ..Step::default()
        });
        Ok(())
    })
}

fn read_facts(database: &Database, draft: &mut Draft) -> Result<()> {
    database.visit("RANK_DEVICE_MAP", "rankId", |it| draft.set_rank(it.number(0)))?;
    database.visit("HOST_INFO", "hostName", |it| {
        draft.rank.host = it.text(0).unwrap_or_default()
    })?;
    let mut clocks = Vec::new();
    database.visit("AICORE_FREQ", "freq", |it| clocks.extend(it.real(0)))?;
    timeline::note_clocks(clocks, draft);

    let mut peaks: Vec<(Option<u64>, Option<u64>)> = Vec::new();
    database.visit("MEMORY_RECORD", "totalAllocated totalReserved", |it| {
        peaks.push((it.number(0), it.number(1)))
    })?;
    sidecars::note_memory(peaks, draft);
    let mut metadata = serde_json::Map::new();
    database.visit("META_DATA", "name value", |it| {
        metadata.extend(
            it.text(0)
                .zip(it.text(1).and_then(|text| serde_json::from_str(&text).ok())),
        );
    })?;
    sidecars::note_metadata(&metadata.into(), draft);
    Ok(())
}
