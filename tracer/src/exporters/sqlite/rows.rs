//! Turns messages into rows of the database.

use anyhow::Result;
use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension, Params, params};
use tracer_analysis::formats::ascend::names;
use tracer_analysis::model::metrics::{
    ActivityRecord, ActivityTrack, CollectiveDetails, Interval, MonitorMessage, RankLabel, RankMetrics,
    TensorRow,
};
use tracer_analysis::model::{ActivityKind, Name, Time, vocabulary};

/// msMonitor's number for what is not known.
const UNKNOWN: u32 = u32::MAX;
/// What msMonitor adds to a marker's id to make its connection id.
const MARKER_ID_OFFSET: i64 = 4_000_000_000;
/// Ids in the table `ENUM_API_TYPE`.
const API_TYPE_NODE: u32 = 10_000;
const API_TYPE_ACL: u32 = 20_000;
/// Ids in the table `ENUM_MSTX_EVENT_TYPE`.
const EVENT_TYPE_MARKER: u32 = 0;
const EVENT_TYPE_RANGE: u32 = 2;
const MAX_CACHED_STRINGS: usize = 1 << 14;

/// A connection, with the ids that new rows need. The caller begins and ends the transactions.
pub(super) struct RowWriter {
    pub connection: Connection,
    /// A cache of the table `STRING_IDS`.
    string_ids: HashMap<Name, i64>,
    /// The newest id of a task or a collective.
    last_id: i64,
}

/// The ids that the rows of one record refer to.
struct RecordIds {
    /// The record's own id, for a task or a collective.
    own: i64,
    /// It links a launch to its work on the device.
    connection: i64,
    /// These three are in `STRING_IDS`.
    name: i64,
    class: i64,
    not_available: i64,
}

impl RowWriter {
    /// Ids continue after those of an earlier run.
    pub fn new(connection: Connection) -> Result<Self> {
        let query = "SELECT max(coalesce((SELECT globalTaskId FROM TASK ORDER BY rowid DESC LIMIT 1), 0),
            coalesce((SELECT opId FROM COMMUNICATION_OP ORDER BY rowid DESC LIMIT 1), 0))";
        let last_id = connection.query_row(query, [], |row| row.get(0))?;
        Ok(Self {
            connection,
            string_ids: HashMap::default(),
            last_id,
        })
    }

    /// After a rollback, the ids of the strings that were added since the last commit mean nothing.
    pub fn forget_string_ids(&mut self) {
        self.string_ids.clear();
    }

    pub fn insert_message(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Joined(label) => self.insert_rank(label)?,
            MonitorMessage::Records(label, records) => {
                for record in records {
                    self.insert_record(label, record)?;
                }
            }
            MonitorMessage::Interval(interval) => self.insert_interval(interval)?,
            MonitorMessage::Tensors {
                label,
                step,
                time,
                rows,
            } => {
                for row in rows {
                    self.insert_tensor(label, *step, *time, row)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn execute(&self, statement: &str, values: impl Params) -> Result<()> {
        self.connection.prepare_cached(statement)?.execute(values)?;
        Ok(())
    }

    /// Adds the string to `STRING_IDS` if it is not there.
    fn string_id(&mut self, text: &str) -> Result<i64> {
        if let Some(id) = self.string_ids.get(text) {
            return Ok(*id);
        }
        let mut select = self
            .connection
            .prepare_cached("SELECT id FROM STRING_IDS WHERE value = ?")?;
        let id = match select.query_row([text], |row| row.get(0)).optional()? {
            Some(id) => id,
            None => self
                .connection
                .prepare_cached("INSERT INTO STRING_IDS (value) VALUES (?)")?
                .insert([text])?,
        };
        if self.string_ids.len() == MAX_CACHED_STRINGS {
            self.string_ids.clear();
        }
        self.string_ids.insert(text.into(), id);
        Ok(id)
    }

    fn insert_rank(&self, label: &RankLabel) -> Result<()> {
        let device = label.device.map_or(-1, i64::from);
        let host_id = names::group_hash(&label.host).to_string();
        self.execute(
            "INSERT OR IGNORE INTO RANK_DEVICE_MAP VALUES (?,?)",
            (label.rank, device),
        )?;
        self.execute("INSERT OR IGNORE INTO NPU_INFO VALUES (?,'UNKNOWN')", [device])?;
        self.execute(
            "INSERT OR IGNORE INTO HOST_INFO VALUES (?,?)",
            (host_id, &label.host),
        )
    }

    fn insert_record(&mut self, label: &RankLabel, record: &ActivityRecord) -> Result<()> {
        let is_marker = record.kind == ActivityKind::Marker;
        let id_offset = if is_marker { MARKER_ID_OFFSET } else { 0 };
        self.last_id += 1;
        let ids = RecordIds {
            own: self.last_id,
            connection: record
                .id
                .map_or(UNKNOWN.into(), |id| id.saturating_add(id_offset)),
            name: self.string_id(&record.name)?,
            class: self.string_id(&record.class)?,
            not_available: self.string_id("N/A")?,
        };
        match (record.place, &record.transfer) {
            (ActivityTrack::Thread(tid), _) if is_marker => {
                self.insert_host_marker(record, &ids, global_tid(label, tid))
            }
            (ActivityTrack::Thread(tid), _) => self.insert_api_call(record, &ids, global_tid(label, tid)),
            (ActivityTrack::Stream { device, .. }, Some(transfer)) => {
                self.insert_collective(record, &ids, device, transfer)
            }
            (ActivityTrack::Stream { device, id: stream }, None) => {
                self.insert_task(record, &ids, label.pid, device, stream)
            }
        }
    }

    fn insert_host_marker(&self, record: &ActivityRecord, ids: &RecordIds, thread: i64) -> Result<()> {
        let event_type = if record.start == record.end {
            EVENT_TYPE_MARKER
        } else {
            EVENT_TYPE_RANGE
        };
        self.execute(
            "INSERT INTO MSTX_EVENTS VALUES (?1,?2,?3,?4,?4,?5,?6,?6,?7,?8)",
            params![
                record.start,
                record.end,
                event_type,
                UNKNOWN,
                ids.name,
                thread,
                ids.class,
                ids.connection
            ],
        )
    }

    fn insert_api_call(&self, record: &ActivityRecord, ids: &RecordIds, thread: i64) -> Result<()> {
        let api_type = if record.name.starts_with("aclrt") {
            API_TYPE_ACL
        } else {
            API_TYPE_NODE
        };
        self.execute(
            "INSERT INTO CANN_API VALUES (?,?,?,?,?,?)",
            params![
                record.start,
                record.end,
                api_type,
                thread,
                ids.connection,
                ids.name
            ],
        )
    }

    fn insert_collective(
        &mut self,
        record: &ActivityRecord,
        ids: &RecordIds,
        device: u32,
        transfer: &CollectiveDetails,
    ) -> Result<()> {
        let group = names::group_hash(&record.class) % 1000;
        // msMonitor numbers collectives from its own start. The framework's number is better, because it is the same
        // on every rank.
        let sequence = transfer.sequence.unwrap_or(ids.own);
        let full_name = self.string_id(&format!("{}_{group:03}_{sequence}_1", record.name))?;
        let algorithm = self.string_id(&transfer.algorithm)?;
        let data_type = vocabulary::data_type_number(&transfer.data_type);
        self.execute(
            "INSERT INTO COMMUNICATION_OP VALUES (?,?,?,?,?,?,0,0,?,?,?,?,?)",
            params![
                full_name,
                record.start,
                record.end,
                ids.connection,
                ids.class,
                ids.own,
                data_type,
                algorithm,
                transfer.count,
                ids.name,
                device
            ],
        )
    }

    /// A task is a kernel, or the device's side of a marker.
    fn insert_task(
        &mut self,
        record: &ActivityRecord,
        ids: &RecordIds,
        pid: u32,
        device: u32,
        stream: u32,
    ) -> Result<()> {
        let is_marker = record.kind == ActivityKind::Marker;
        let task_type = if is_marker {
            self.string_id("MsTx")?
        } else {
            ids.class
        };
        self.execute(
            "INSERT INTO TASK VALUES (?1,?2,?3,?4,?5,?6,?7,?8,?9,?8,?8)",
            params![
                record.start,
                record.end,
                device,
                ids.connection,
                ids.own,
                pid,
                task_type,
                UNKNOWN,
                stream
            ],
        )?;
        if is_marker {
            return Ok(());
        }
        self.execute(
            "INSERT INTO COMPUTE_TASK_INFO VALUES (?1,?2,?3,?3,?4,?5,?5,?5,?5,?5,?5,?5,?5,?5,?5)",
            params![ids.name, ids.own, UNKNOWN, ids.class, ids.not_available],
        )
    }

    fn insert_interval(&self, interval: &Interval) -> Result<()> {
        for metrics in &interval.ranks {
            self.insert_rank_metrics(interval, metrics)?;
        }
        self.execute(
            "UPDATE SESSION_TIME_INFO SET startTimeNs = coalesce(startTimeNs, ?), endTimeNs = ?",
            params![interval.start_ns, interval.end_ns],
        )
    }

    fn insert_rank_metrics(&self, interval: &Interval, metrics: &RankMetrics) -> Result<()> {
        let label = &metrics.label;
        self.execute(
            "INSERT INTO INTERVALS VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
            params![
                interval.start_ns,
                interval.end_ns,
                label.job,
                label.rank,
                label.host,
                label.pid,
                metrics.step.map(signed),
                signed(metrics.steps),
                metrics.step_median_us,
                metrics.step_p99_us,
                metrics.computing,
                metrics.exposed_communication,
                metrics.idle,
                metrics.straggler,
                signed(metrics.missing_records)
            ],
        )?;
        for (kind, total) in &metrics.kinds {
            self.execute(
                "INSERT INTO INTERVAL_KINDS VALUES (?,?,?,?,?,?,?)",
                params![
                    interval.end_ns,
                    label.job,
                    label.rank,
                    kind.to_string(),
                    signed(total.count),
                    total.time_ns,
                    signed(total.bytes)
                ],
            )?;
        }
        for (kind, batches) in metrics.serving.iter().flat_map(|serving| &serving.batches) {
            self.execute(super::schema::BATCHES_TABLE, params![])?;
            self.execute(
                "INSERT INTO INTERVAL_BATCHES VALUES (?,?,?,?,?,?,?,?,?,?,?)",
                params![
                    interval.end_ns,
                    label.job,
                    label.rank,
                    kind.to_string(),
                    signed(batches.steps),
                    batches.total_us,
                    batches.median_us,
                    batches.p99_us,
                    batches.requests.map(signed),
                    batches.tokens.map(signed),
                    batches.graph_steps.map(signed)
                ],
            )?;
        }
        Ok(())
    }

    /// Each statistic gets a row. SQLite stores NaN as NULL.
    fn insert_tensor(&self, label: &RankLabel, step: u64, time: Time, row: &TensorRow) -> Result<()> {
        for (statistic, value) in row.columns.iter().zip(&row.values) {
            self.execute(
                "INSERT INTO TENSORS VALUES (?,?,?,?,?,?,?,?,?,?)",
                params![
                    time,
                    label.job,
                    label.rank,
                    step as i64,
                    row.micro_step,
                    &*row.kind,
                    row.stage,
                    &*row.name,
                    &**statistic,
                    value
                ],
            )?;
        }
        Ok(())
    }
}

/// msMonitor's id of a thread has the pid in its upper half.
fn global_tid(label: &RankLabel, tid: u32) -> i64 {
    (i64::from(label.pid) << 32) | i64::from(tid)
}

/// SQLite's integers are signed.
fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}
