//! Reads the SQLite export of Ascend PyTorch Profiler, MindSpore, msprof or msMonitor.
//!
//! A row's cells are asked for by their position in the list of columns just above.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::chip::CoreUse;
use super::kernel_flops::{CubeKernel, TensorList};
use super::peers::{TaskEnds, has_one_peer, set_peer};
use super::pipes::{Pipe, PipeUse};
use super::rank_facts::{MemoryPeaks, store_clock_rates, store_metadata};
use crate::formats::ascend::kept_columns::join_cells;
use crate::formats::ascend::names;
use crate::formats::ascend::schema::{ApiType, NO_NUMBER};
use crate::formats::draft::{Detail, Draft, DraftStep, Link, UNKNOWN_DEVICE, shapes_of_dims, unnamed_thread};
use crate::formats::sqlite::{Database, DatabaseRow};
use crate::model::kernels::carries_collective;
use crate::model::{Args, Category, Chip, Diagnostic, Name, Slice, Track, key, name};

const UNNAMED: Name = name!("(unnamed)");
/// The kernel table's names for what [`CaptureDatabase::kept_cells`] gives.
const KEPT_COLUMNS: [&str; 7] = [
    "Block Dim",
    "Mix Block Dim",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
];

/// A table of strings by their ids. Other tables hold the ids in place of the strings.
struct StringIds(HashMap<i64, Name>);

/// What our own export says about its steps, in order. Other databases have none.
///
/// A launch can be made after the end of the step that asked for it, so times alone would misplace its work.
struct ExportedSteps(Vec<ExportedStep>);

struct ExportedStep {
    first_work_id: i64,
    number: Option<u64>,
    partial: bool,
    missing: u64,
}

/// What `COMPUTE_TASK_INFO` and `TASK_PMU_INFO` say about a task that is a kernel.
struct KernelInfo {
    name: Name,
    args: Args,
}

/// The devices that tasks ran on. The table of collectives has no device in older versions.
#[derive(Default)]
struct TaskDevices {
    by_connection_id: HashMap<i64, u32>,
    of_last_task: Option<u32>,
}

struct CaptureDatabase {
    database: Database,
    strings: StringIds,
    exported_steps: ExportedSteps,
}

/// Whether an SQLite file holds a capture. The database of npu-trace's `monitor` may be beside the captures.
pub fn is_capture_database(path: &Path) -> bool {
    Database::open(path).is_ok_and(|database| {
        database.has_table("STRING_IDS")
            && database.has_table("TASK")
            && !database.has_table("INTERVAL_KINDS")
    })
}

/// Adds all that the database holds to the draft.
pub fn read(path: &Path, detail: Detail, draft: &mut Draft) -> Result<()> {
    let capture = CaptureDatabase::open(path)?;
    let kernels = capture.read_kernel_info(detail, &mut draft.rank.chip)?;
    if detail == Detail::Everything {
        draft.imported().table_columns = KEPT_COLUMNS.map(String::from).into();
    }
    let devices = capture.read_tasks(&kernels, draft)?;
    capture.read_collectives(&devices, draft)?;
    capture.read_cann_calls(draft)?;
    capture.read_framework_calls(draft)?;
    capture.read_markers_and_collections(draft)?;
    capture.read_steps(draft)?;
    capture.read_rank_facts(draft)
}

impl CaptureDatabase {
    fn open(path: &Path) -> Result<Self> {
        let database = Database::open(path)?;
        let strings = StringIds::read(&database, "STRING_IDS", "id value")?;
        ensure!(
            !strings.0.is_empty(),
            Diagnostic::new("it has no table STRING_IDS with names in it").with_advice(
                "Name ascend_pytorch_profiler_N.db, or the folder that holds the capture. \
                 msMonitor writes its names only when it is stopped."
            )
        );
        let exported_steps = ExportedSteps::read(&database)?;
        Ok(Self {
            database,
            strings,
            exported_steps,
        })
    }

    /// Returns the kernels by their task ids.
    fn read_kernel_info(&self, detail: Detail, chip: &mut Chip) -> Result<HashMap<i64, KernelInfo>> {
        let pipes_by_task = self.read_pipes()?;
        let mut kernels = HashMap::default();
        let columns = "globalTaskId name taskType opType opState inputShapes \
                       inputFormats outputShapes outputFormats blockDim mixBlockDim inputDataTypes outputDataTypes";
        self.database.visit("COMPUTE_TASK_INFO", columns, |row| {
            let Some(task_id) = row.integer(0) else { return };
            let name = self.strings.get(&row, 1).unwrap_or(UNNAMED);
            let core = self.strings.get(&row, 2);
            let mut args = Args::new();
            if let Some(core) = &core {
                args.push((key::KERNEL_TYPE, Name::new(names::kernel_type(core)).into()));
            }
            for (key, index) in [(key::OP_TYPE, 3), (key::OP_STATE, 4), (key::INPUT_SHAPES, 5)] {
                if let Some(text) = self.strings.get(&row, index) {
                    args.push((key, Name::new(text.trim_matches('"')).into()));
                }
            }
            if carries_collective(&name) || core.is_some_and(|core| names::is_communicating_core(&core)) {
                args.push((key::IN_COLLECTIVE, true.into()));
            }
            if let Some(pipes) = pipes_by_task.get(&task_id) {
                pipes.describe(&self.strings.get(&row, 3).unwrap_or_default(), &mut args);
            }
            if let Some(blocks) = row
                .integer::<u32>(9)
                .filter(|blocks| (1..NO_NUMBER).contains(blocks))
            {
                args.push((key::BLOCK_DIM, blocks.into()));
            }
            if detail == Detail::Everything {
                args.push((key::TABLE_CELLS, self.kept_cells(&row).into()));
            }
            if let Some(flops) = self.read_cube_kernel(&row, chip) {
                args.push((key::FLOPS, flops.into()));
            }
            kernels.insert(task_id, KernelInfo { name, args });
        })?;
        Ok(kernels)
    }

    /// Returns the FLOPs of a row of [`Self::read_kernel_info`], and notes what it says about the chip.
    fn read_cube_kernel(&self, row: &DatabaseRow, chip: &mut Chip) -> Option<i64> {
        let op_type = self.strings.get(row, 3)?;
        let kind = CubeKernel::of(&op_type)?;
        let core_use = CoreUse {
            blocks: row.integer(9),
            ..CoreUse::default()
        };
        core_use.store_in(&op_type, chip);
        let texts = [5, 6, 7, 8].map(|index| self.strings.get(row, index));
        let tensors = |first: usize| TensorList {
            shapes: texts[first].as_deref(),
            formats: texts[first + 1].as_deref(),
        };
        kind.count(tensors(0), tensors(2))
    }

    /// The cells of [`KEPT_COLUMNS`], from a row of [`Self::read_kernel_info`].
    fn kept_cells(&self, row: &DatabaseRow) -> Name {
        let numbers = [9, 10].map(|index| row.text(index).unwrap_or_default());
        let texts =
            [11, 6, 7, 12, 8].map(|index| self.strings.get(row, index).unwrap_or_default().to_string());
        join_cells(numbers.iter().chain(&texts))
    }

    /// Returns the use of each kernel's units, by task id.
    fn read_pipes(&self) -> Result<HashMap<i64, PipeUse>> {
        let mut by_task: HashMap<i64, PipeUse> = HashMap::default();
        self.database
            .visit("TASK_PMU_INFO", "globalTaskId name value", |row| {
                if let Some(ratio) = row.real(2).filter(|ratio| *ratio > 0.0)
                    && let Some(name) = self.strings.get(&row, 1).filter(|name| name.ends_with("ratio"))
                    && let Some(pipe) = Pipe::of_column(&name.replace('_', ""))
                    && let Some(task_id) = row.integer(0)
                {
                    by_task.entry(task_id).or_default().add(pipe, ratio);
                }
            })?;
        Ok(by_task)
    }

    fn read_tasks(&self, kernels: &HashMap<i64, KernelInfo>, draft: &mut Draft) -> Result<TaskDevices> {
        let mut devices = TaskDevices::default();
        let columns = "startNs endNs deviceId streamId connectionId globalTaskId taskType";
        self.database.try_visit("TASK", columns, |row| {
            let device = row.integer(2).unwrap_or(UNKNOWN_DEVICE);
            let stream = row.integer(3).unwrap_or(NO_NUMBER);
            let connection_id = row.integer(4);
            let task_id = row.integer(5);
            let task_type = self.strings.get(&row, 6);

            let mut slice = slice_of(
                &row,
                Category::Task,
                task_type,
                Track::Stream { device, id: stream },
            )?;
            if let Some(kernel) = task_id.and_then(|id| kernels.get(&id)) {
                slice.category = Category::Kernel;
                slice.name = kernel.name.clone();
                slice.args = kernel.args.clone();
            }
            devices.of_last_task = Some(device);
            if let Some(id) = connection_id {
                devices.by_connection_id.insert(id, device);
            }
            let has_launch = slice.category == Category::Kernel || slice.name.as_str() == "MEMCPY_ASYNC";
            let link = connection_id.filter(|_| has_launch).map(Link::Launched);
            draft.push(slice, link).step = self.exported_steps.step_of_work(task_id);
            Ok(())
        })?;
        Ok(devices)
    }

    fn read_collectives(&self, devices: &TaskDevices, draft: &mut Draft) -> Result<()> {
        let data_types = StringIds::read(&self.database, "ENUM_HCCL_DATA_TYPE", "id name")?;
        let columns = "startNs endNs opName groupName connectionId dataType count algType deviceId opId";
        let mut transfers = HashMap::default();
        self.database.try_visit("COMMUNICATION_OP", columns, |row| {
            let name = self.strings.get(&row, 2);
            let communicator = self.strings.get(&row, 3).unwrap_or_default();
            let connection_id = row.integer(4);
            let data_type = data_types.get(&row, 5);
            let count = row.integer(6);
            let algorithm = self.strings.get(&row, 7);
            let device = row.integer(8).or(devices.of_connection(connection_id));
            let work_id = row.integer(9);

            let mut slice = slice_of(
                &row,
                Category::Collective,
                name,
                Track::Communicator(communicator),
            )?;
            names::set_size(&mut slice, data_type.as_deref(), count);
            if let Some(algorithm) = algorithm {
                slice.set(key::ALGORITHM, algorithm);
            }
            if let Some(device) = device {
                slice.set(key::DEVICE, device);
            }
            if let Some(id) = work_id.filter(|_| has_one_peer(&slice)) {
                transfers.insert(id, draft.slices.len());
            }
            draft.push(slice, connection_id.map(Link::Launched)).step =
                self.exported_steps.step_of_work(work_id);
            Ok(())
        })?;
        self.read_peers(&transfers, draft)
    }

    /// `transfers` has the index in the draft of each send and receive, by its `opId`.
    fn read_peers(&self, transfers: &HashMap<i64, usize>, draft: &mut Draft) -> Result<()> {
        if transfers.is_empty() {
            return Ok(());
        }
        let mut tasks_by_index: HashMap<usize, Vec<TaskEnds>> = HashMap::default();
        self.database
            .visit("COMMUNICATION_TASK_INFO", "opId srcRank dstRank", |row| {
                if let Some(index) = row.integer(0).and_then(|id: i64| transfers.get(&id)) {
                    let ends = TaskEnds::new(row.integer(1), row.integer(2));
                    tasks_by_index.entry(*index).or_default().extend(ends);
                }
            })?;
        for (index, tasks) in tasks_by_index {
            set_peer(&mut draft.slices[index].slice, tasks.into_iter());
        }
        Ok(())
    }

    fn read_cann_calls(&self, draft: &mut Draft) -> Result<()> {
        let columns = "startNs endNs name globalTid connectionId";
        self.database.try_visit("CANN_API", columns, |row| {
            // The upper half of a global thread id is the process.
            let global_tid: i64 = row.integer(3).unwrap_or(0);
            draft.rank.pid = (global_tid >> 32) as u32;
            let slice = slice_of(&row, Category::Api, self.strings.get(&row, 2), thread_of(&row, 3))?;
            draft.push(slice, row.integer(4).map(Link::Launch));
            Ok(())
        })
    }

    fn read_framework_calls(&self, draft: &mut Draft) -> Result<()> {
        let mut connection_ids: HashMap<i64, i64> = HashMap::default();
        self.database.visit("CONNECTION_IDS", "id connectionId", |row| {
            if let Some((id, connection_id)) = row.integer(0).zip(row.integer(1)) {
                connection_ids.insert(id, connection_id);
            }
        })?;
        let columns = "startNs endNs name globalTid connectionId type inputShapes";
        self.database.try_visit("PYTORCH_API", columns, |row| {
            let type_number = row.integer(5);
            let has_type = |api_type: ApiType| type_number == Some(api_type.number());
            let category = if has_type(ApiType::Trace) {
                Category::Python
            } else if has_type(ApiType::Mstx) {
                Category::Marker
            } else {
                Category::Framework
            };
            let mut slice = slice_of(&row, category, self.strings.get(&row, 2), thread_of(&row, 3))?;
            if let Some(shapes) = self.strings.get(&row, 6).as_deref().and_then(shapes_of_dims) {
                slice.set(key::INPUT_SHAPES, Name::from(shapes));
            }
            let mut link = None;
            if has_type(ApiType::Queue)
                && let Some(&id) = row.integer(4).and_then(|id| connection_ids.get(&id))
            {
                let is_dequeue = slice.name.starts_with("Dequeue");
                link = Some(if is_dequeue {
                    Link::Dequeue(id)
                } else {
                    Link::Enqueue(id)
                });
            }
            draft.push(slice, link);
            Ok(())
        })
    }

    /// Reads the mstx markers, and Python's garbage collections.
    fn read_markers_and_collections(&self, draft: &mut Draft) -> Result<()> {
        self.database
            .try_visit("MSTX_EVENTS", "startNs endNs message globalTid domainId", |row| {
                let mut slice = slice_of(
                    &row,
                    Category::Marker,
                    self.strings.get(&row, 2),
                    thread_of(&row, 3),
                )?;
                if let Some(domain) = self.strings.get(&row, 4) {
                    slice.set(key::DOMAIN, domain);
                }
                draft.push(slice, None);
                Ok(())
            })?;
        self.database
            .try_visit("GC_RECORD", "startNs endNs globalTid", |row| {
                let slice = slice_of(&row, Category::Python, Some(name!("GC")), thread_of(&row, 2))?;
                draft.push(slice, None);
                Ok(())
            })
    }

    fn read_steps(&self, draft: &mut Draft) -> Result<()> {
        self.database.try_visit("STEP_TIME", "startNs endNs id", |row| {
            let slice = slice_of(&row, Category::Framework, None, Track::Health)?;
            draft.steps.push(DraftStep::spanning(&slice, row.integer(2)));
            Ok(())
        })?;
        self.exported_steps.add_completeness(&mut draft.steps);
        Ok(())
    }

    fn read_rank_facts(&self, draft: &mut Draft) -> Result<()> {
        let database = &self.database;
        database.visit("RANK_DEVICE_MAP", "rankId", |row| draft.set_rank(row.integer(0)))?;
        database.visit("HOST_INFO", "hostName", |row| {
            draft.rank.host = row.text(0).unwrap_or_default();
        })?;

        database.visit("NPU_INFO", "name", |row| draft.rank.chip.name = row.text(0))?;

        let mut megahertz = Vec::new();
        database.visit("AICORE_FREQ", "freq", |row| megahertz.extend(row.real(0)))?;
        store_clock_rates(&megahertz, draft);

        let mut peaks = MemoryPeaks::default();
        database.visit("MEMORY_RECORD", "totalAllocated totalReserved", |row| {
            peaks.add_record(row.integer(0), row.integer(1));
        })?;
        peaks.store_in(draft);

        store_metadata(&database.metadata()?.into(), draft);
        Ok(())
    }
}

impl StringIds {
    /// `columns` are those of the id and of the string.
    fn read(database: &Database, table: &str, columns: &str) -> Result<Self> {
        let mut strings = HashMap::default();
        database.visit(table, columns, |row| {
            if let Some((id, text)) = row.integer(0).zip(row.text(1)) {
                strings.insert(id, Name::from(text));
            }
        })?;
        Ok(Self(strings))
    }

    /// The string whose id is in a cell, unless it says that there is no value.
    fn get(&self, row: &DatabaseRow, index: usize) -> Option<Name> {
        let string = self.0.get(&row.integer(index)?)?;
        names::known_value(string).map(|_| string.clone())
    }
}

impl ExportedSteps {
    fn read(database: &Database) -> Result<Self> {
        let mut steps = Vec::new();
        database.visit("NPU_TRACE_STEP", "firstWorkId id partial missing", |row| {
            if let Some(first_work_id) = row.integer(0) {
                steps.push(ExportedStep {
                    first_work_id,
                    number: row.integer(1),
                    partial: row.integer(2) == Some(1),
                    missing: row.integer(3).unwrap_or(0),
                });
            }
        })?;
        steps.sort_by_key(|step| step.first_work_id);
        Ok(Self(steps))
    }

    fn step_of_work(&self, work_id: Option<i64>) -> Option<u64> {
        let work_id = work_id?;
        let begun = self.0.partition_point(|step| step.first_work_id <= work_id);
        self.0[..begun].last()?.number
    }

    /// Sets in each step whether it is partial, and how many records it lacks.
    fn add_completeness(&self, steps: &mut [DraftStep]) {
        let by_number: HashMap<_, _> = self.0.iter().map(|step| (step.number, step)).collect();
        for step in steps {
            if let Some(exported) = by_number.get(&step.number) {
                step.partial = exported.partial;
                step.missing = exported.missing;
            }
        }
    }
}

impl TaskDevices {
    fn of_connection(&self, connection_id: Option<i64>) -> Option<u32> {
        let device = connection_id.and_then(|id| self.by_connection_id.get(&id));
        device.copied().or(self.of_last_task)
    }
}

/// Makes a slice of a row whose first two cells are its start and its end.
fn slice_of(row: &DatabaseRow, category: Category, name: Option<Name>, track: Track) -> Result<Slice> {
    let start = row.integer(0).context("a row has no start time")?;
    let end = row.integer(1).unwrap_or(start);
    Ok(Slice::new(category, name.unwrap_or(UNNAMED), track, start, end))
}

/// The track of a cell with a global thread id, whose lower half is the thread.
fn thread_of(row: &DatabaseRow, index: usize) -> Track {
    unnamed_thread(row.integer::<i64>(index).unwrap_or(0) as u32)
}
