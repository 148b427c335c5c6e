//! Writes `ascend_pytorch_profiler_N.db` or `msprof_*.db`, and `analysis.db`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use foldhash::HashMap;
use rusqlite::{ToSql, params_from_iter};
use serde_json::Value;
use strum::IntoEnumIterator;

use super::columns::{StepTimes, step_times};
use super::communication::CollectiveList;
use super::database_schema::{ANALYSIS_SCHEMA, MAIN_SCHEMA, MEMORY_SCHEMA, SCHEMA_VERSION};
use super::kernel_table::known_cell;
use super::memory::{ALLOCATOR_COMPONENT, block_name, collect_blocks, device_memory_samples};
use super::unnamed_database::UnnamedDatabase;
use super::work::Work;
use crate::analysis::memory::{DeviceMemory, samples};
use crate::formats::ascend::kept_columns::KeptColumns;
use crate::formats::ascend::names;
use crate::formats::ascend::schema::ApiType;
use crate::formats::draft::unnamed_thread;
use crate::model::{Category, Name, Rank, Slice, StepData, Time, Track, key, vocabulary};

/// The number of every `HcclDataType` is below this.
const DATA_TYPE_LIMIT: u32 = 32;
/// The columns of the kernel table that describe tensors, in the order of `COMPUTE_TASK_INFO`.
const TENSOR_COLUMNS: [&str; 6] = [
    "Input Formats",
    "Input Data Types",
    "Input Shapes",
    "Output Formats",
    "Output Data Types",
    "Output Shapes",
];
/// The numbers in `ENUM_MSTX_EVENT_TYPE`.
const MARK: i64 = 0;
const RANGE: i64 = 2;

/// The two databases of one rank.
pub struct DatabaseWriter {
    path: PathBuf,
    rank: Rank,
    kept: Rc<KeptColumns>,
    main: UnnamedDatabase,
    string_ids: HashMap<Name, i64>,
    step_rows: Vec<StepRow>,
    first_start: Time,
    last_end: Time,
    memory: DeviceMemory,
    has_memory_tables: bool,
    /// How many slices the earlier steps had. A slice's number in the whole file is its id, as a task and as a cause.
    earlier_slices: i64,
}

/// A row of `StepTraceTime`.
struct StepRow {
    number: Option<u64>,
    times: StepTimes,
}

impl DatabaseWriter {
    pub fn create(path: PathBuf, rank: &Rank) -> Result<Self> {
        Ok(Self {
            path,
            kept: KeptColumns::of(rank).into(),
            rank: rank.clone(),
            main: UnnamedDatabase::new(MAIN_SCHEMA)?,
            string_ids: HashMap::default(),
            step_rows: Vec::new(),
            first_start: Time::MAX,
            last_end: 0,
            memory: DeviceMemory::default(),
            has_memory_tables: false,
            earlier_slices: 0,
        })
    }

    pub fn write(&mut self, step: &StepData, all_work: &[Work]) -> Result<()> {
        let number = step.step.map(|number| number as i64);
        let missing = step.device.map_or(0, |device| device.missing as i64);
        self.main.insert(
            "NPU_TRACE_STEP VALUES (?,?,?,?)",
            (number, self.earlier_slices, step.partial, missing),
        )?;
        for work in all_work {
            match &work.slice.track {
                Track::Communicator(communicator) => self.write_collective(work, communicator)?,
                _ => self.write_kernel(work)?,
            }
        }
        for (slice, id) in step.slices.iter().zip(self.earlier_slices..) {
            self.first_start = self.first_start.min(slice.start);
            self.last_end = self.last_end.max(slice.end);
            self.write_other_slice(slice, id)?;
        }
        self.earlier_slices += step.slices.len() as i64;
        self.write_memory_records(step)?;
        if let Some(number) = step.step {
            self.write_step_time(step, number)?;
        }
        if let Some(times) = step_times(step) {
            self.step_rows.push(StepRow {
                number: step.step,
                times,
            });
        }
        Ok(())
    }

    pub fn finish(mut self, metadata: &Value) -> Result<()> {
        self.write_memory_blocks()?;
        self.write_dictionaries()?;
        self.write_rank_facts(metadata)?;
        self.main.save(&self.path)
    }

    fn write_collective(&mut self, work: &Work, communicator: &Name) -> Result<()> {
        let slice = work.slice;
        let name = self.string_id(&work.name);
        let op_type = self.string_id(&work.op_type());
        let group = self.string_id(communicator);
        let algorithm = self.string_id_of_arg(slice, key::ALGORITHM);
        let data_type = slice
            .text(key::DATA_TYPE)
            .and_then(|name| vocabulary::data_type_number(name));
        let values = (
            name,
            slice.start,
            slice.end,
            self.id_of_cause(slice),
            group,
            self.id_of_work(work),
            data_type,
            algorithm,
            slice.number(key::COUNT),
            op_type,
            self.rank.device,
        );
        self.main.insert(
            "COMMUNICATION_OP VALUES (?,?,?,?,?,?,NULL,NULL,?,?,?,?,?)",
            values,
        )
    }

    fn write_kernel(&mut self, work: &Work) -> Result<()> {
        let slice = work.slice;
        let id = self.id_of_work(work);
        let name = self.string_id(&work.name);
        let op_type = self.string_id(&work.op_type());
        let core = self.string_id(work.core());
        let op_state = self.string_id_of_arg(slice, key::OP_STATE);
        let kept = Rc::clone(&self.kept);
        let kept = kept.cells_of(slice);
        let cell = |column| known_cell(column, &kept, slice);
        let number = |column| cell(column)?.parse::<i64>().ok();
        let mut values = vec![
            name,
            Some(id),
            number("Block Dim"),
            number("Mix Block Dim"),
            core,
            op_type,
        ];
        for column in TENSOR_COLUMNS {
            values.push(cell(column).and_then(|text| self.string_id(&text)));
        }
        values.push(op_state);
        self.main.insert(
            "COMPUTE_TASK_INFO VALUES (?,?,?,?,?,?,?,?,?,?,?,?,NULL,?,NULL)",
            params_from_iter(values),
        )?;
        let task_type = self.string_id_of_arg(slice, key::KERNEL_TYPE);
        self.write_task(slice, id, task_type, work.stream())
    }

    fn write_task(&self, slice: &Slice, id: i64, task_type: Option<i64>, stream: Option<u32>) -> Result<()> {
        let launch = self.id_of_cause(slice);
        let values = (
            slice.start,
            slice.end,
            self.rank.device,
            launch,
            id,
            self.rank.pid,
            task_type,
            stream,
        );
        self.main
            .insert("TASK VALUES (?,?,?,?,?,?,?,NULL,?,NULL,NULL)", values)
    }

    /// Writes a slice of the host, or a task that is no kernel. The vendor has no table for the rest.
    fn write_other_slice(&mut self, slice: &Slice, id: i64) -> Result<()> {
        match (&slice.track, slice.category) {
            (_, Category::System) => Ok(()),
            (Track::Thread { id: thread, .. }, Category::Api) => self.write_cann_call(slice, id, *thread),
            (Track::Thread { id: thread, .. }, Category::Marker) => self.write_marker(slice, id, *thread),
            (Track::Thread { id: thread, .. }, _) => self.write_framework_call(slice, id, *thread),
            (Track::Stream { id: stream, .. }, Category::Task) => {
                let task_type = self.string_id(&slice.name);
                self.write_task(slice, id, task_type, Some(*stream))
            }
            _ => Ok(()),
        }
    }

    fn write_cann_call(&mut self, slice: &Slice, id: i64, thread: u32) -> Result<()> {
        let (api_type, name) = ApiType::of_call(&slice.name);
        let name = self.string_id(name);
        let values = (
            slice.start,
            slice.end,
            api_type.number(),
            self.global_tid(thread),
            id,
            name,
        );
        self.main.insert("CANN_API VALUES (?,?,?,?,?,?)", values)?;
        if let Some((direction, bytes)) = slice.text(key::DIRECTION).zip(slice.number(key::BYTES)) {
            self.main.insert(
                "MEMCPY_INFO VALUES (?, ?, ifnull((SELECT id FROM ENUM_MEMCPY_OPERATION WHERE name = ?), 65535))",
                (id, bytes, direction.as_str()),
            )?;
        }
        Ok(())
    }

    fn write_marker(&mut self, slice: &Slice, id: i64, thread: u32) -> Result<()> {
        let event_type = if slice.duration() == 0 { MARK } else { RANGE };
        let message = self.string_id(&slice.name);
        let domain = self.string_id_of_arg(slice, key::DOMAIN);
        let values = (
            slice.start,
            slice.end,
            event_type,
            message,
            self.global_tid(thread),
            domain,
            id,
        );
        self.main
            .insert("MSTX_EVENTS VALUES (?1,?2,?3,NULL,NULL,?4,?5,?5,?6,?7)", values)
    }

    fn write_framework_call(&mut self, slice: &Slice, id: i64, thread: u32) -> Result<()> {
        let api_type = match slice.category {
            Category::Python => ApiType::Trace,
            _ if slice.name.starts_with("Enqueue") || slice.name.starts_with("Dequeue") => ApiType::Queue,
            _ => ApiType::Op,
        };
        let connection = (api_type == ApiType::Queue).then_some(id);
        if connection.is_some() {
            let enqueue = self.id_of_cause(slice).unwrap_or(id);
            self.main.insert("CONNECTION_IDS VALUES (?,?)", (id, enqueue))?;
        }
        let shapes = self.string_id_of_arg(slice, key::INPUT_SHAPES);
        let types = self.string_id_of_arg(slice, key::INPUT_TYPES);
        let name = self.string_id(&slice.name);
        self.main.insert(
            "PYTORCH_API (startNs, endNs, globalTid, connectionId, name, type, inputShapes, inputDtypes) \
             VALUES (?,?,?,?,?,?,?,?)",
            (
                slice.start,
                slice.end,
                self.global_tid(thread),
                connection,
                name,
                api_type.number(),
                shapes,
                types,
            ),
        )
    }

    /// Writes the step's row, and its range `ProfilerStep#N` unless the step has that already.
    fn write_step_time(&mut self, step: &StepData, number: u64) -> Result<()> {
        self.main
            .insert("STEP_TIME VALUES (?,?,?)", (number as i64, step.start, step.end))?;
        let name = Name::from(format!("ProfilerStep#{number}"));
        if step.is_inferred || step.slices.iter().any(|slice| slice.name == name) {
            return Ok(());
        }
        let main_thread = unnamed_thread(self.rank.inner_pid);
        self.write_other_slice(
            &Slice::new(Category::Framework, name, main_thread, step.start, step.end),
            0,
        )
    }

    fn write_memory_records(&mut self, step: &StepData) -> Result<()> {
        for (time, bytes) in device_memory_samples(step) {
            let values = (self.string_id("device"), bytes, time, self.rank.device);
            self.main.insert("NPU_MEM VALUES (?,NULL,?,?,?)", values)?;
        }
        collect_blocks(&mut self.memory, step);
        for (time, [allocated, reserved, ..]) in samples(step) {
            self.create_memory_tables()?;
            let component = self.string_id(ALLOCATOR_COMPONENT);
            let signed = |bytes: Option<u64>| bytes.map(|bytes| bytes as i64);
            let values = (
                component,
                time,
                signed(allocated),
                signed(reserved),
                self.rank.device,
            );
            self.main
                .insert("MEMORY_RECORD VALUES (?,?,?,?,NULL,NULL,?)", values)?;
        }
        Ok(())
    }

    fn write_memory_blocks(&mut self) -> Result<()> {
        for block in std::mem::take(&mut self.memory.largest) {
            self.create_memory_tables()?;
            let values = (
                self.string_id(block_name(&block)),
                block.bytes as i64,
                self.rank.device,
            );
            self.main
                .insert("OP_MEMORY (name, size, deviceId) VALUES (?,?,?)", values)?;
        }
        Ok(())
    }

    fn create_memory_tables(&mut self) -> Result<()> {
        if !self.has_memory_tables {
            self.main.create_tables(MEMORY_SCHEMA)?;
            self.has_memory_tables = true;
        }
        Ok(())
    }

    /// Writes the tables that give the text for an id.
    fn write_dictionaries(&self) -> Result<()> {
        for (text, id) in &self.string_ids {
            self.main.insert("STRING_IDS VALUES (?,?)", (id, text.as_str()))?;
        }
        for api_type in ApiType::iter() {
            self.main
                .insert("ENUM_API_TYPE VALUES (?,?)", (api_type.number(), api_type.name()))?;
        }
        for number in (0..DATA_TYPE_LIMIT).filter(|number| vocabulary::data_bytes(*number, 1).is_some()) {
            let name = names::vendor_data_type(&vocabulary::data_type(number));
            self.main
                .insert("ENUM_HCCL_DATA_TYPE VALUES (?,?)", (number, name))?;
        }
        Ok(())
    }

    fn write_rank_facts(&self, metadata: &Value) -> Result<()> {
        let Self { main, rank, .. } = self;
        let host_uid = names::group_hash(&rank.host).to_string();
        let session_start = self.first_start.min(self.last_end);
        main.insert("RANK_DEVICE_MAP VALUES (?,?)", (rank.rank, rank.device))?;
        main.insert("HOST_INFO VALUES (?,?)", (host_uid, &rank.host))?;
        main.insert("NPU_INFO VALUES (?,NULL)", [rank.device])?;
        main.insert("SESSION_TIME_INFO VALUES (?,?)", (session_start, self.last_end))?;
        for entry in SCHEMA_VERSION {
            main.insert("META_DATA VALUES (?,?)", entry)?;
        }
        for (name, value) in metadata.as_object().into_iter().flatten() {
            main.insert("META_DATA VALUES (?,?)", (name, value.to_string()))?;
        }
        Ok(())
    }

    pub fn write_analysis(&self, path: &Path, collectives: &CollectiveList) -> Result<()> {
        let analysis = UnnamedDatabase::new(ANALYSIS_SCHEMA)?;
        for row in &self.step_rows {
            let step = row.number.map(|number| number.to_string());
            let microseconds = row.times.map(|time| time.map(|time| time as f64 / 1e3));
            let mut values: Vec<&dyn ToSql> = vec![&self.rank.device, &step];
            values.extend(microseconds.iter().map(|time| time as &dyn ToSql));
            analysis.insert("StepTraceTime VALUES (?,?,?,?,?,?,?,?,?,?,?)", values.as_slice())?;
        }
        for entry in &collectives.entries {
            let values = (
                entry.name.as_str(),
                entry.group_hash.to_string(),
                entry.start_us,
                entry.elapsed_ms,
                entry.transit_ms,
                entry.step.as_str(),
                entry.kind,
            );
            analysis.insert("CommAnalyzerTime VALUES (?,?,?,?,?,NULL,NULL,NULL,?,?)", values)?;
        }
        analysis.save(path)
    }

    /// A string's id in `STRING_IDS`. An empty string means that the value is not known, and has none.
    fn string_id(&mut self, text: &str) -> Option<i64> {
        if text.is_empty() {
            return None;
        }
        if let Some(id) = self.string_ids.get(text) {
            return Some(*id);
        }
        let id = self.string_ids.len() as i64;
        self.string_ids.insert(text.into(), id);
        Some(id)
    }

    fn string_id_of_arg(&mut self, slice: &Slice, key: Name) -> Option<i64> {
        self.string_id(slice.text(key)?)
    }

    fn id_of_work(&self, work: &Work) -> i64 {
        self.earlier_slices + work.slice_index as i64
    }

    fn id_of_cause(&self, slice: &Slice) -> Option<i64> {
        slice.cause.map(|index| self.earlier_slices + i64::from(index))
    }

    /// The vendor's id of a thread, which has the process in its upper half.
    fn global_tid(&self, thread: u32) -> i64 {
        i64::from(self.rank.pid) << 32 | i64::from(thread)
    }
}
