//! The tables of the database: msMonitor's, and our own `INTERVALS`, `INTERVAL_KINDS`, `INTERVAL_BATCHES` and `TENSORS`.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::Connection;
use tracer_analysis::formats::ascend::names;
use tracer_analysis::formats::import::Database;
use tracer_analysis::model::vocabulary;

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
/// Only a server has rows for this table, so it is created with the first of them.
pub(super) const BATCHES_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS INTERVAL_BATCHES (endNs INTEGER, job TEXT, rank INTEGER, kind TEXT, steps INTEGER,
        totalUs REAL, medianUs REAL, p99Us REAL, requests INTEGER, tokens INTEGER, graphSteps INTEGER)";
/// Every HCCL data type that we know has a number below this.
const DATA_TYPE_LIMIT: u32 = 32;

/// Creates the tables in an empty database.
pub(super) fn create(connection: &Connection) -> Result<()> {
    connection.execute_batch(&format!("BEGIN; {SCHEMA}"))?;
    for number in 0..DATA_TYPE_LIMIT {
        let is_known = vocabulary::data_bytes(number, 1).is_some();
        if is_known {
            let word = names::vendor_data_type(&vocabulary::data_type(number));
            connection.execute("INSERT INTO ENUM_HCCL_DATA_TYPE VALUES (?,?)", (number, word))?;
        }
    }
    Ok(connection.execute_batch("COMMIT")?)
}

/// Fails unless the database has the tables that this release writes.
pub(super) fn check_version(connection: &Connection) -> Result<()> {
    let query = "SELECT value FROM META_DATA WHERE name = 'NPU_TRACE_FORMAT'";
    let version: Option<String> = connection.query_row(query, [], |row| row.get(0)).ok();
    ensure!(
        version.as_deref() == Some("1"),
        "it is there, and is no database of this npu-trace's"
    );
    Ok(())
}

/// Whether some release of npu-trace wrote the file.
///
/// This only reads, so it leaves no journal beside another program's database. It needs no journal of ours either,
/// because our schema is in the main file from the start.
pub(super) fn is_own(path: &Path) -> bool {
    let mut is_own = false;
    let _ = Database::open(path).and_then(|database| {
        database.visit("META_DATA", "name", |row| {
            is_own |= row.text(0).as_deref() == Some("NPU_TRACE_FORMAT");
        })
    });
    is_own
}
