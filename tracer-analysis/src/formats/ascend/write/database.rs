//! `ascend_pytorch_profiler_N.db` and `analysis.db`.
//!
//! SQLite would find a file again by its path, which others may change. So each is built with no name, and copied.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use foldhash::HashMap;
use rusqlite::{Connection, MAIN_DB, Params, params};
use serde_json::Value;

use super::communication::Communication;
use super::tables::step_figures;
use super::{Row, api_level, memory};
use crate::analysis::memory::{Memory, samples};
use crate::formats::ascend::names;
use crate::model::{Category, Name, Rank, Slice, StepData, Time, Track, key, vocabulary};

/// The last table is our own. It has what the vendor's cannot hold: which work is a step's, and whether that is all.
const SCHEMA: &str = "
    CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT);
    CREATE TABLE TASK (startNs INTEGER, endNs INTEGER, deviceId INTEGER, connectionId INTEGER, globalTaskId INTEGER,
        globalPid INTEGER, taskType INTEGER, contextId INTEGER, streamId INTEGER, taskId INTEGER, modelId INTEGER);
    CREATE TABLE COMPUTE_TASK_INFO (name INTEGER, globalTaskId INTEGER PRIMARY KEY, blockDim INTEGER, mixBlockDim INTEGER,
        taskType INTEGER, opType INTEGER, inputFormats INTEGER, inputDataTypes INTEGER, inputShapes INTEGER,
        outputFormats INTEGER, outputDataTypes INTEGER, outputShapes INTEGER, attrInfo INTEGER, opState INTEGER,
        hf32Eligible INTEGER);
    CREATE TABLE COMMUNICATION_OP (opName INTEGER, startNs INTEGER, endNs INTEGER, connectionId INTEGER, groupName INTEGER,
        opId INTEGER PRIMARY KEY, relay INTEGER, retry INTEGER, dataType INTEGER, algType INTEGER, count NUMERIC,
        opType INTEGER, deviceId INTEGER);
    CREATE TABLE CANN_API (startNs INTEGER, endNs INTEGER, type INTEGER, globalTid INTEGER,
        connectionId INTEGER PRIMARY KEY, name INTEGER);
    CREATE TABLE PYTORCH_API (startNs TEXT, endNs TEXT, globalTid INTEGER, connectionId INTEGER, name INTEGER,
        sequenceNumber INTEGER, fwdThreadId INTEGER, inputDtypes INTEGER, inputShapes INTEGER, callchainId INTEGER, type INTEGER);
    CREATE TABLE CONNECTION_IDS (id INTEGER, connectionId INTEGER);
    CREATE TABLE STEP_TIME (id INTEGER, startNs INTEGER, endNs INTEGER);
    CREATE TABLE RANK_DEVICE_MAP (rankId INTEGER, deviceId INTEGER);
    CREATE TABLE HOST_INFO (hostUid TEXT, hostName TEXT);
    CREATE TABLE NPU_INFO (id INTEGER, name TEXT);
    CREATE TABLE META_DATA (name TEXT, value TEXT);
    CREATE TABLE SESSION_TIME_INFO (startTimeNs INTEGER, endTimeNs INTEGER);
    CREATE TABLE ENUM_API_TYPE (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE ENUM_HCCL_DATA_TYPE (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE NPU_TRACE_STEP (id INTEGER, firstWorkId INTEGER, partial INTEGER, missing INTEGER);";
const ANALYSIS_SCHEMA: &str = "
    CREATE TABLE StepTraceTime (deviceId INTEGER, step TEXT, computing NUMERIC, communication_not_overlapped NUMERIC,
        overlapped NUMERIC, communication NUMERIC, free NUMERIC, stage NUMERIC, bubble NUMERIC,
        communication_not_overlapped_and_exclude_receive NUMERIC, preparing NUMERIC);
    CREATE TABLE CommAnalyzerTime (hccl_op_name TEXT, group_name TEXT, start_timestamp NUMERIC, elapse_time NUMERIC,
        transit_time NUMERIC, wait_time NUMERIC, synchronization_time NUMERIC, idle_time NUMERIC, step TEXT, type TEXT);";
const MEMORY_SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS MEMORY_RECORD (component INTEGER, timestamp INTEGER, totalAllocated INTEGER,
        totalReserved INTEGER, totalActive INTEGER, streamPtr INTEGER, deviceId INTEGER);
    CREATE TABLE IF NOT EXISTS OP_MEMORY (name INTEGER, size INTEGER, allocationTime INTEGER, releaseTime INTEGER,
        activeReleaseTime INTEGER, duration INTEGER, activeDuration INTEGER, allocationTotalAllocated INTEGER,
        allocationTotalReserved INTEGER, allocationTotalActive INTEGER, releaseTotalAllocated INTEGER,
        releaseTotalReserved INTEGER, releaseTotalActive INTEGER, streamPtr INTEGER, deviceId INTEGER);";
const API_TYPES: [(i64, &str); 9] = [
    (5000, "runtime"),
    (5500, "hccl"),
    (10000, "node"),
    (15000, "model"),
    (20000, "acl"),
    (50001, "op"),
    (50002, "queue"),
    (50003, "trace"),
    (50004, "mstx"),
];

pub struct Database {
    folder: PathBuf,
    rank: Rank,
    main: Connection,
    strings: HashMap<Name, i64>,
    steps: Vec<(Option<u64>, [Option<Time>; 9])>,
    span: (Time, Time),
    memory: Memory,
    /// Slices so far. A slice's number is its id as a task and as a cause.
    count: i64,
}

fn scratch(schema: &str) -> Result<Connection> {
    let connection = Connection::open("")?;
    connection.execute_batch(&format!(
        "PRAGMA journal_mode = OFF; PRAGMA cache_size = -256; BEGIN; {schema}"
    ))?;
    Ok(connection)
}

fn insert(connection: &Connection, statement: &str, values: impl Params) -> Result<()> {
    connection
        .prepare_cached(&format!("INSERT INTO {statement}"))?
        .execute(values)?;
    Ok(())
}

fn save(mut connection: Connection, path: &Path) -> Result<()> {
    connection.execute_batch("COMMIT")?;
    Ok(fs::write(path, &*connection.serialize(MAIN_DB)?)?)
}

fn api_type(name: &str) -> Option<i64> {
    API_TYPES
        .iter()
        .find(|(_, known)| *known == name)
        .map(|(number, _)| *number)
}

impl Database {
    pub fn create(folder: &Path, rank: &Rank) -> Result<Self> {
        let (strings, steps, count) = Default::default();
        Ok(Self {
            folder: folder.into(),
            rank: rank.clone(),
            main: scratch(SCHEMA)?,
            strings,
            steps,
            span: (Time::MAX, 0),
            memory: Memory::default(),
            count,
        })
    }

    /// None for what is not known.
    fn string(&mut self, text: &str) -> Option<i64> {
        let next = self.strings.len() as i64;
        (!text.is_empty()).then(|| {
            self.strings
                .get(text)
                .copied()
                .unwrap_or_else(|| *self.strings.entry(text.into()).or_insert(next))
        })
    }

    fn argument(&mut self, slice: &Slice, key: Name) -> Option<i64> {
        self.string(slice.text(key)?)
    }

    pub fn write(&mut self, unit: &StepData, rows: &[Row]) -> Result<()> {
        let missing = unit.device.map_or(0, |device| device.missing as i64);
        let own = (
            unit.step.map(|step| step as i64),
            self.count,
            unit.partial,
            missing,
        );
        insert(&self.main, "NPU_TRACE_STEP VALUES (?,?,?,?)", own)?;
        rows.iter().try_for_each(|row| self.write_work(row))?;
        for (slice, id) in unit.slices.iter().zip(self.count..) {
            self.span = (self.span.0.min(slice.start), self.span.1.max(slice.end));
            self.write_other(slice, id)?;
        }
        self.count += unit.slices.len() as i64;
        memory::add_landmarks(&mut self.memory, unit);
        for (nth, (time, figures)) in samples(unit).enumerate() {
            self.main
                .execute_batch(if nth == 0 { MEMORY_SCHEMA } else { "" })?;
            let [allocated, reserved, ..] = figures.map(|it| it.map(|bytes| bytes as i64));
            let values = (self.string("PTA"), time, allocated, reserved, self.rank.device);
            insert(&self.main, "MEMORY_RECORD VALUES (?,?,?,?,NULL,NULL,?)", values)?;
        }
        if let Some(step) = unit.step {
            insert(
                &self.main,
                "STEP_TIME VALUES (?,?,?)",
                params![step as i64, unit.start, unit.end],
            )?;
            let name = Name::from(format!("ProfilerStep#{step}"));
            if !unit.is_inferred && unit.slices.iter().all(|slice| slice.name != name) {
                let thread = Track::Thread {
                    id: self.rank.inner_pid,
                    name: Name::default(),
                };
                self.write_other(
                    &Slice::new(Category::Framework, name, thread, unit.start, unit.end),
                    0,
                )?;
            }
        }
        self.steps
            .extend(step_figures(unit).map(|figures| (unit.step, figures)));
        Ok(())
    }

    fn write_work(&mut self, row: &Row) -> Result<()> {
        let (slice, id, device) = (row.slice, self.count + row.index as i64, self.rank.device);
        let (name, op_type, cause) = (
            self.string(&row.name),
            self.string(&row.op_type()),
            slice.cause.map(|it| self.count + i64::from(it)),
        );
        if let Track::Communicator(communicator) = &slice.track {
            let (group, algorithm) = (self.string(communicator), self.argument(slice, key::ALGORITHM));
            let (data_type, count) = (
                slice
                    .text(key::DATA_TYPE)
                    .and_then(|it| vocabulary::data_type_number(it)),
                slice.number(key::COUNT),
            );
            let values = params![
                name,
                slice.start,
                slice.end,
                cause,
                group,
                id,
                data_type,
                algorithm,
                count,
                op_type,
                device
            ];
            return insert(
                &self.main,
                "COMMUNICATION_OP VALUES (?,?,?,?,?,?,NULL,NULL,?,?,?,?,?)",
                values,
            );
        }
        let (core, state, shapes) = (
            self.string(row.core()),
            self.argument(slice, key::OP_STATE),
            self.argument(slice, key::INPUT_SHAPES),
        );
        let values = params![name, id, core, op_type, shapes, state];
        insert(
            &self.main,
            "COMPUTE_TASK_INFO (name, globalTaskId, taskType, opType, inputShapes, opState) VALUES (?,?,?,?,?,?)",
            values,
        )?;
        let kind = self.argument(slice, key::KERNEL_TYPE);
        self.write_task(slice, id, kind, row.stream())
    }

    fn write_task(&self, slice: &Slice, id: i64, kind: Option<i64>, stream: Option<u32>) -> Result<()> {
        let cause = slice.cause.map(|it| self.count + i64::from(it));
        let values = params![
            slice.start,
            slice.end,
            self.rank.device,
            cause,
            id,
            self.rank.pid,
            kind,
            stream
        ];
        insert(&self.main, "TASK VALUES (?,?,?,?,?,?,?,NULL,?,NULL,NULL)", values)
    }

    fn write_other(&mut self, slice: &Slice, id: i64) -> Result<()> {
        let thread = match (&slice.track, slice.category) {
            (_, Category::System) => return Ok(()),
            (Track::Thread { id, .. }, _) => i64::from(self.rank.pid) << 32 | i64::from(*id),
            (Track::Stream { id: stream, .. }, Category::Task) => {
                let kind = self.string(&slice.name);
                return self.write_task(slice, id, kind, Some(*stream));
            }
            _ => return Ok(()),
        };
        let kind = match slice.category {
            Category::Api => {
                let (level, name) = api_level(&slice.name);
                let values = params![
                    slice.start,
                    slice.end,
                    api_type(level),
                    thread,
                    id,
                    self.string(name)
                ];
                return insert(&self.main, "CANN_API VALUES (?,?,?,?,?,?)", values);
            }
            Category::Python => "trace",
            Category::Marker => "mstx",
            _ if slice.name.starts_with("Enqueue") || slice.name.starts_with("Dequeue") => "queue",
            _ => "op",
        };
        let connection = (kind == "queue").then_some(id);
        if connection.is_some() {
            insert(
                &self.main,
                "CONNECTION_IDS VALUES (?,?)",
                params![id, slice.cause.map_or(id, |it| self.count + i64::from(it))],
            )?;
        }
        let (shapes, types) = (
            self.argument(slice, key::INPUT_SHAPES),
            self.argument(slice, key::INPUT_TYPES),
        );
        let values = params![
            slice.start,
            slice.end,
            thread,
            connection,
            self.string(&slice.name),
            api_type(kind),
            shapes,
            types
        ];
        insert(
            &self.main,
            "PYTORCH_API (startNs, endNs, globalTid, connectionId, name, type, inputShapes, inputDtypes) VALUES (?,?,?,?,?,?,?,?)",
            values,
        )
    }

    pub fn finish(mut self, communication: &Communication, metadata: &Value) -> Result<()> {
        for block in std::mem::take(&mut self.memory.largest) {
            self.main.execute_batch(MEMORY_SCHEMA)?;
            let values = (
                self.string(memory::name_of(&block)),
                block.bytes as i64,
                self.rank.device,
            );
            insert(
                &self.main,
                "OP_MEMORY (name, size, deviceId) VALUES (?,?,?)",
                values,
            )?;
        }
        let (main, rank) = (&self.main, &self.rank);
        self.strings
            .iter()
            .try_for_each(|(text, id)| insert(main, "STRING_IDS VALUES (?,?)", params![id, &**text]))?;
        API_TYPES
            .iter()
            .try_for_each(|it| insert(main, "ENUM_API_TYPE VALUES (?,?)", *it))?;
        for number in (0..32).filter(|number| vocabulary::data_bytes(*number, 1).is_some()) {
            insert(
                main,
                "ENUM_HCCL_DATA_TYPE VALUES (?,?)",
                (number, names::data_type_word(&vocabulary::data_type(number))),
            )?;
        }
        insert(main, "RANK_DEVICE_MAP VALUES (?,?)", (rank.rank, rank.device))?;
        insert(
            main,
            "HOST_INFO VALUES (?,?)",
            (names::group_hash(&rank.host).to_string(), &rank.host),
        )?;
        insert(main, "NPU_INFO VALUES (?,NULL)", [rank.device])?;
        insert(
            main,
            "SESSION_TIME_INFO VALUES (?,?)",
            (self.span.0.min(self.span.1), self.span.1),
        )?;
        let version = [("", "1.2.0"), ("_MAJOR", "1"), ("_MINOR", "2"), ("_MICRO", "0")];
        let version = version
            .into_iter()
            .map(|(part, value)| (format!("SCHEMA_VERSION{part}"), value.to_owned()));
        let entries = metadata
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name.clone(), value.to_string()));
        version
            .chain(entries)
            .try_for_each(|entry| insert(main, "META_DATA VALUES (?,?)", entry))?;
        save(
            self.main,
            &self
                .folder
                .join(format!("ascend_pytorch_profiler_{}.db", rank.rank)),
        )?;

        let analysis = scratch(ANALYSIS_SCHEMA)?;
        for (step, figures) in &self.steps {
            let [a, b, c, d, e, f, g, h, i] = figures.map(|it| it.map(|time| time as f64 / 1e3));
            let values = params![
                rank.device,
                step.map(|step| step.to_string()),
                a,
                b,
                c,
                d,
                e,
                f,
                g,
                h,
                i
            ];
            insert(&analysis, "StepTraceTime VALUES (?,?,?,?,?,?,?,?,?,?,?)", values)?;
        }
        for it in &communication.0 {
            let values = params![
                &*it.name,
                it.hash.to_string(),
                it.start_us,
                it.elapsed_ms,
                it.transit_ms,
                &*it.step,
                it.kind
            ];
            insert(
                &analysis,
                "CommAnalyzerTime VALUES (?,?,?,?,?,NULL,NULL,NULL,?,?)",
                values,
            )?;
        }
        save(analysis, &self.folder.join("analysis.db"))
    }
}
