//! msMonitor's database, with a table of our own for the intervals. Names are written with the rows that use them, so
//! the file of a monitor that was killed is whole, and others can read it meanwhile.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, params};
use tracer_analysis::formats::ascend::names;
use tracer_analysis::formats::import::Database;
use tracer_analysis::model::metrics::{ActivityRecord, Interval, MonitorMessage, Place, RankLabel};
use tracer_analysis::model::{ActivityKind, Diagnose, Diagnostic, Name, vocabulary};

use super::{Directory, Exporter};

const SCHEMA: &str = "
    CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT UNIQUE);
    CREATE TABLE TASK (startNs INTEGER, endNs INTEGER, deviceId INTEGER, connectionId INTEGER, globalTaskId INTEGER,
        globalPid INTEGER, taskType INTEGER, contextId INTEGER, streamId INTEGER, taskId INTEGER, modelId INTEGER);
    CREATE TABLE COMPUTE_TASK_INFO (name INTEGER, globalTaskId INTEGER, blockNum INTEGER, mixBlockNum INTEGER,
        taskType INTEGER, opType INTEGER, inputFormats INTEGER, inputDataTypes INTEGER, inputShapes INTEGER,
        outputFormats INTEGER, outputDataTypes INTEGER, outputShapes INTEGER, attrInfo INTEGER, opState INTEGER,
        hf32Eligible INTEGER);
    CREATE TABLE COMMUNICATION_OP (opName INTEGER, startNs INTEGER, endNs INTEGER, connectionId INTEGER, groupName INTEGER,
        opId INTEGER, relay INTEGER, retry INTEGER, dataType INTEGER, algType INTEGER, count NUMERIC, opType INTEGER,
        deviceId INTEGER);
    CREATE TABLE CANN_API (startNs INTEGER, endNs INTEGER, type INTEGER, globalTid INTEGER, connectionId INTEGER, name INTEGER);
    CREATE TABLE MSTX_EVENTS (startNs INTEGER, endNs INTEGER, eventType INTEGER, rangeId INTEGER, category INTEGER,
        message INTEGER, globalTid INTEGER, endGlobalTid INTEGER, domainId INTEGER, connectionId INTEGER);
    CREATE TABLE RANK_DEVICE_MAP (rankId INTEGER, deviceId INTEGER, UNIQUE (rankId, deviceId));
    CREATE TABLE HOST_INFO (hostUid TEXT UNIQUE, hostName TEXT);
    CREATE TABLE NPU_INFO (id INTEGER UNIQUE, name TEXT);
    CREATE TABLE SESSION_TIME_INFO (startTimeNs INTEGER, endTimeNs INTEGER);
    INSERT INTO SESSION_TIME_INFO VALUES (NULL, NULL);
    CREATE TABLE META_DATA (name TEXT, value TEXT);
    INSERT INTO META_DATA VALUES ('SCHEMA_VERSION', '1.2.0'), ('SCHEMA_VERSION_MAJOR', '1'), ('SCHEMA_VERSION_MINOR', '2'),
        ('SCHEMA_VERSION_MICRO', '0'), ('NPU_TRACE_FORMAT', '1');
    CREATE TABLE ENUM_API_TYPE (id INTEGER PRIMARY KEY, name TEXT);
    INSERT INTO ENUM_API_TYPE VALUES (5000, 'runtime'), (10000, 'node'), (20000, 'acl');
    CREATE TABLE ENUM_MSTX_EVENT_TYPE (id INTEGER PRIMARY KEY, name TEXT);
    INSERT INTO ENUM_MSTX_EVENT_TYPE VALUES (0, 'marker'), (1, 'push/pop'), (2, 'start/end'), (3, 'marker_ex');
    CREATE TABLE ENUM_HCCL_DATA_TYPE (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE INTERVALS (startNs INTEGER, endNs INTEGER, job TEXT, rank INTEGER, host TEXT, pid INTEGER, step INTEGER,
        steps INTEGER, stepMedianUs REAL, stepP99Us REAL, computing REAL, exposedCommunication REAL, idle REAL,
        straggler TEXT, missingRecords INTEGER);
    CREATE TABLE INTERVAL_KINDS (endNs INTEGER, job TEXT, rank INTEGER, kind TEXT, count INTEGER, timeNs INTEGER, bytes INTEGER);
    CREATE TABLE TENSORS (timeNs INTEGER, job TEXT, rank INTEGER, step INTEGER, microStep INTEGER, kind TEXT, vppStage INTEGER,
        name TEXT, statistic TEXT, value REAL);";
/// msMonitor's number for what is not known, and what it adds to a marker's id.
const UNKNOWN: u32 = u32::MAX;
const MARKER_IDS: i64 = 4_000_000_000;
const MAX_REMEMBERED: usize = 1 << 14;

pub struct Sqlite {
    directory: Directory,
    connection: Connection,
    strings: HashMap<Name, i64>,
    /// The last id of a task or a collective.
    last_id: i64,
}

/// Only reads, so it leaves nothing beside another program's database. The schema is in the main file from the start.
fn is_own(path: &Path) -> bool {
    let mut is_own = false;
    let _ = Database::open(path).and_then(|database| {
        database.visit("META_DATA", "name", |it| {
            is_own |= it.text(0).as_deref() == Some("NPU_TRACE_FORMAT")
        })
    });
    is_own
}

impl Sqlite {
    /// Adds to a file that an earlier run wrote, and refuses any other.
    pub fn open(path: &Path) -> Result<Self> {
        let (directory, name) = Directory::of_file(path)?;
        let place = fs::canonicalize(directory.pinned(""))?.join(&name);
        let found = directory
            .append_to_own(&name, "database", |_| is_own(&place))?
            .metadata()?;
        let open = || {
            ensure!(found.is_file(), "it is not a regular file");
            let flags = OpenFlags::SQLITE_OPEN_READ_WRITE
                | OpenFlags::SQLITE_OPEN_NOFOLLOW
                | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let connection = Connection::open_with_flags(&place, flags)?;
            if found.len() == 0 {
                connection.execute_batch(&format!("BEGIN; {SCHEMA}"))?;
                for number in (0..32).filter(|number| vocabulary::data_bytes(*number, 1).is_some()) {
                    let word = names::data_type_word(&vocabulary::data_type(number));
                    connection.execute("INSERT INTO ENUM_HCCL_DATA_TYPE VALUES (?,?)", (number, word))?;
                }
                connection.execute_batch("COMMIT")?;
            }
            let format = "SELECT value FROM META_DATA WHERE name = 'NPU_TRACE_FORMAT'";
            let format: Option<String> = connection.query_row(format, [], |row| row.get(0)).ok();
            ensure!(
                format.as_deref() == Some("1"),
                "it is there, and is no database of this npu-trace's"
            );
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
            let last = "SELECT max(coalesce((SELECT globalTaskId FROM TASK ORDER BY rowid DESC LIMIT 1), 0),
                coalesce((SELECT opId FROM COMMUNICATION_OP ORDER BY rowid DESC LIMIT 1), 0))";
            Ok((connection.query_row(last, [], |row| row.get(0))?, connection))
        };
        let (last_id, connection) = open().diagnose(|| {
            Diagnostic::new(format!("cannot write {}", path.display())).with_advice("Choose another name.")
        })?;
        Ok(Self {
            directory,
            connection,
            strings: HashMap::default(),
            last_id,
        })
    }

    fn insert(&self, statement: &str, values: impl Params) -> Result<()> {
        self.connection.prepare_cached(statement)?.execute(values)?;
        Ok(())
    }

    fn string(&mut self, text: &str) -> Result<i64> {
        if let Some(id) = self.strings.get(text) {
            return Ok(*id);
        } else if self.strings.len() == MAX_REMEMBERED {
            self.strings.clear();
        }
        let mut find = self
            .connection
            .prepare_cached("SELECT id FROM STRING_IDS WHERE value = ?")?;
        let id = match find.query_row([text], |row| row.get(0)).optional()? {
            Some(id) => id,
            None => self
                .connection
                .prepare_cached("INSERT INTO STRING_IDS (value) VALUES (?)")?
                .insert([text])?,
        };
        Ok(*self.strings.entry(text.into()).or_insert(id))
    }

    fn join(&self, who: &RankLabel) -> Result<()> {
        let device = who.device.map_or(-1, i64::from);
        self.insert(
            "INSERT OR IGNORE INTO RANK_DEVICE_MAP VALUES (?,?)",
            (who.rank, device),
        )?;
        self.insert("INSERT OR IGNORE INTO NPU_INFO VALUES (?,'UNKNOWN')", [device])?;
        self.insert(
            "INSERT OR IGNORE INTO HOST_INFO VALUES (?,?)",
            (names::group_hash(&who.host).to_string(), &who.host),
        )
    }

    fn record(&mut self, who: &RankLabel, it: &ActivityRecord) -> Result<()> {
        let (name, class, none) = (
            self.string(&it.name)?,
            self.string(&it.class)?,
            self.string("N/A")?,
        );
        let offset = if it.kind == ActivityKind::Marker {
            MARKER_IDS
        } else {
            0
        };
        let connection = it.id.map_or(UNKNOWN.into(), |id| id.saturating_add(offset));
        self.last_id += 1;
        match (it.place, &it.transfer) {
            (Place::Thread(tid), _) => {
                let thread = i64::from(who.pid) << 32 | i64::from(tid);
                if it.kind == ActivityKind::Marker {
                    let values = params![
                        it.start,
                        it.end,
                        if it.start == it.end { 0 } else { 2 },
                        UNKNOWN,
                        name,
                        thread,
                        class,
                        connection
                    ];
                    return self.insert(
                        "INSERT INTO MSTX_EVENTS VALUES (?1,?2,?3,?4,?4,?5,?6,?6,?7,?8)",
                        values,
                    );
                }
                let level = if it.name.starts_with("aclrt") {
                    20000
                } else {
                    10000
                };
                self.insert(
                    "INSERT INTO CANN_API VALUES (?,?,?,?,?,?)",
                    (it.start, it.end, level, thread, connection, name),
                )
            }
            (Place::Stream { device, .. }, Some(transfer)) => {
                // msMonitor counts from its start. The framework's own number is the same on every rank.
                let (group, number) = (
                    names::group_hash(&it.class) % 1000,
                    transfer.sequence.unwrap_or(self.last_id),
                );
                let full_name = self.string(&format!("{}_{group:03}_{number}_1", it.name))?;
                let (algorithm, data_type) = (
                    self.string(&transfer.algorithm)?,
                    vocabulary::data_type_number(&transfer.data_type),
                );
                let values = params![
                    full_name,
                    it.start,
                    it.end,
                    connection,
                    class,
                    self.last_id,
                    data_type,
                    algorithm,
                    transfer.count,
                    name,
                    device
                ];
                self.insert(
                    "INSERT INTO COMMUNICATION_OP VALUES (?,?,?,?,?,?,0,0,?,?,?,?,?)",
                    values,
                )
            }
            (Place::Stream { device, id }, None) => {
                let task_type = if it.kind == ActivityKind::Marker {
                    self.string("MsTx")?
                } else {
                    class
                };
                let values = params![
                    it.start,
                    it.end,
                    device,
                    connection,
                    self.last_id,
                    who.pid,
                    task_type,
                    UNKNOWN,
                    id
                ];
                self.insert(
                    "INSERT INTO TASK VALUES (?1,?2,?3,?4,?5,?6,?7,?8,?9,?8,?8)",
                    values,
                )?;
                if it.kind == ActivityKind::Marker {
                    return Ok(());
                }
                let statement =
                    "INSERT INTO COMPUTE_TASK_INFO VALUES (?1,?2,?3,?3,?4,?5,?5,?5,?5,?5,?5,?5,?5,?5,?5)";
                self.insert(statement, (name, self.last_id, UNKNOWN, class, none))
            }
        }
    }

    fn interval(
        &self,
        Interval {
            start_ns,
            end_ns,
            ranks,
            ..
        }: &Interval,
    ) -> Result<()> {
        let number = |it: u64| i64::try_from(it).unwrap_or(i64::MAX);
        for it in ranks {
            let RankLabel {
                job, rank, host, pid, ..
            } = &it.label;
            let values = params![
                start_ns,
                end_ns,
                job,
                rank,
                host,
                pid,
                it.step.map(number),
                number(it.steps),
                it.step_median_us,
                it.step_p99_us,
                it.computing,
                it.exposed_communication,
                it.idle,
                it.straggler,
                number(it.missing_records)
            ];
            self.insert(
                "INSERT INTO INTERVALS VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
                values,
            )?;
            for (kind, total) in &it.kinds {
                let values = (
                    end_ns,
                    job,
                    rank,
                    kind.to_string(),
                    number(total.count),
                    total.time_ns,
                    number(total.bytes),
                );
                self.insert("INSERT INTO INTERVAL_KINDS VALUES (?,?,?,?,?,?,?)", values)?;
            }
        }
        self.insert(
            "UPDATE SESSION_TIME_INFO SET startTimeNs = coalesce(startTimeNs, ?), endTimeNs = ?",
            (start_ns, end_ns),
        )
    }

    /// After a failure, ids that were handed out since the last commit mean nothing.
    fn or_roll_back(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|_| {
            let _ = self.connection.execute_batch("ROLLBACK");
            self.strings.clear();
        })
    }
}

impl Exporter for Sqlite {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        self.directory.check_room()?;
        if self.connection.is_autocommit() {
            self.connection.execute_batch("BEGIN IMMEDIATE")?;
        }
        let outcome = match message {
            MonitorMessage::Joined(who) => self.join(who),
            MonitorMessage::Records(who, records) => records.iter().try_for_each(|it| self.record(who, it)),
            MonitorMessage::Interval(interval) => self.interval(interval),
            // SQLite stores NaN as NULL.
            MonitorMessage::Tensors {
                who,
                step,
                time,
                rows,
            } => rows.iter().try_for_each(|it| {
                it.columns.iter().zip(&it.values).try_for_each(|(column, value)| {
                    let values = (
                        time,
                        &who.job,
                        who.rank,
                        *step as i64,
                        it.micro_step,
                        &*it.kind,
                        it.stage,
                        &*it.name,
                        &**column,
                        value,
                    );
                    self.insert("INSERT INTO TENSORS VALUES (?,?,?,?,?,?,?,?,?,?)", values)
                })
            }),
            _ => Ok(()),
        };
        self.or_roll_back(outcome)
    }

    fn flush(&mut self) -> Result<()> {
        if self.connection.is_autocommit() {
            return Ok(());
        }
        self.or_roll_back(self.connection.execute_batch("COMMIT").map_err(Into::into))
    }

    fn wants_records(&self) -> bool {
        true
    }
}

impl Drop for Sqlite {
    /// Leaves one file, which opens on a disk that is read-only too.
    fn drop(&mut self) {
        let _ = self.connection.execute_batch("PRAGMA journal_mode = DELETE");
    }
}
