//! Reads a rank's tables from its `analysis.db`, and from the database of its capture.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::rank_tables::{
    Collective, DatabaseOrigin, Link, Measures, OperationId, RankTables, StepRow, TIME_FIELDS, Traffic,
    time_key,
};
use crate::formats::ascend::read::files::{FolderFiles, is_database};
use crate::formats::content::WhileReading;
use crate::formats::sqlite::{Database, DatabaseRow};

/// The first columns of each query for operations.
const ID_FIELDS: &str = "step type hccl_op_name group_name";

/// Returns `None` if the folder lacks one of the databases. `text` has what its text files gave.
pub fn read_rank(root: &Path, files: &FolderFiles, text: &RankTables) -> Result<Option<RankTables>> {
    let analysis = files.iter().find(|file| file.name == "analysis.db");
    let capture = files.iter().find(|file| is_database(&file.name));
    let Some((analysis, capture)) = analysis.zip(capture) else {
        return Ok(None);
    };
    let mut tables = RankTables {
        rank: text.rank,
        metadata: text.metadata.clone(),
        ..RankTables::default()
    };
    read_analysis(&analysis.path, &mut tables).while_reading(&analysis.path)?;
    read_origin(&capture.path, root, &mut tables).while_reading(&capture.path)?;
    Ok(Some(tables))
}

/// Reads a row of a query for `step` and then [`TIME_FIELDS`].
pub fn step_row(row: &DatabaseRow) -> StepRow {
    StepRow {
        step: row.text(0).unwrap_or_default(),
        times: std::array::from_fn(|index| row.real(1 + index)),
    }
}

fn read_origin(path: &Path, root: &Path, tables: &mut RankTables) -> Result<()> {
    let database = Database::open(path)?;
    let mut origin = DatabaseOrigin {
        folder: root.canonicalize()?,
        ..DatabaseOrigin::default()
    };
    database.visit("RANK_DEVICE_MAP", "deviceId", |row| {
        origin.device = row.integer(0)
    })?;
    database.visit("HOST_INFO", "hostUid hostName", |row| {
        origin.host_uid = row.text(0).unwrap_or_default();
        origin.host_name = row.text(1).unwrap_or_default();
    })?;
    tables.origin = Some(origin);

    let mut metadata = tables.metadata.as_object().cloned().unwrap_or_default();
    metadata.extend(database.metadata()?);
    tables.metadata = metadata.into();
    Ok(())
}

fn operation_id(row: &DatabaseRow) -> OperationId {
    let text = |index| row.text(index).unwrap_or_default();
    OperationId {
        step: row.text(0).unwrap_or("step".into()),
        is_p2p: text(1) == "p2p",
        key: format!("{}@{}", text(2), text(3)),
    }
}

fn read_analysis(path: &Path, tables: &mut RankTables) -> Result<()> {
    let database = Database::open(path)?;
    database.visit("StepTraceTime", &format!("step {TIME_FIELDS}"), |row| {
        tables.steps.push(step_row(&row));
    })?;
    for (id, measures) in read_measures(&database)? {
        tables.collectives.push(Collective::new(id, &measures)?);
    }

    let fields = format!("{ID_FIELDS} src_rank dst_rank transport_type transit_time transit_size op_name");
    database.visit("CommAnalyzerMatrix", &fields, |row| {
        let ends = row.integer(4).zip(row.integer(5));
        tables.links.extend(ends.map(|ends| Link {
            id: operation_id(&row),
            ends,
            traffic: Traffic {
                transport: row.text(6).unwrap_or_default(),
                milliseconds: row.real(7).unwrap_or(0.0),
                megabytes: row.real(8).unwrap_or(0.0),
                collective: row.text(9),
                bandwidth: 0.0,
            },
        }));
    })
}

fn read_measures(database: &Database) -> Result<IndexMap<OperationId, Measures>> {
    use time_key::{ELAPSED, IDLE, START, SYNCHRONIZATION, TRANSIT, WAIT};

    let mut all: IndexMap<OperationId, Measures> = IndexMap::new();
    let fields = format!(
        "{ID_FIELDS} start_timestamp elapse_time transit_time wait_time synchronization_time idle_time"
    );
    database.visit("CommAnalyzerTime", &fields, |row| {
        let times = &mut all.entry(operation_id(&row)).or_default().times;
        for (name, index) in [START, ELAPSED, TRANSIT, WAIT, SYNCHRONIZATION, IDLE]
            .into_iter()
            .zip(4..)
        {
            times.extend(row.real(index).map(|time| (name.into(), time.into())));
        }
    })?;

    // There is a row for each size of packet, and each repeats the totals of its kind of link.
    let fields = format!(
        "{ID_FIELDS} transport_type transit_size transit_time bandwidth large_packet_ratio package_size count total_duration"
    );
    database.visit("CommAnalyzerBandwidth", &fields, |row| {
        let number = |index| row.real(index).unwrap_or(0.0);
        let transports = &mut all.entry(operation_id(&row)).or_default().transports;
        let transport = transports.entry(row.text(4).unwrap_or_default()).or_default();
        transport.megabytes = number(5);
        transport.milliseconds = number(6);
        transport.bandwidth = number(7);
        transport.large_packet_ratio = row.real(8);
        let packets = (row.integer(10).unwrap_or(0), number(11));
        transport.packets.insert(number(9).to_string(), packets);
    })?;
    Ok(all)
}
