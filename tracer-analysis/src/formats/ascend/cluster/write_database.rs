//! Writes the summary as `cluster_analysis.db`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use rusqlite::params_from_iter;
use rusqlite::types::Value;

use super::groups::{Groups, as_cell};
use super::matrix::matrix_of;
use super::rank_tables::time_key::{
    ELAPSED, IDLE, START, SYNCHRONIZATION, SYNCHRONIZATION_RATIO, TRANSIT, WAIT, WAIT_RATIO,
};
use super::rank_tables::{Collective, DATABASE_FILE, RankTables};
use super::step_table::{StepTable, Subject, SummaryRow};
use super::totals::totals_of;
use crate::formats::ascend::write::unnamed_database::UnnamedDatabase;

const SCHEMA: &str = "
    CREATE TABLE CommunicationGroupMapping (type TEXT, rank_set TEXT, group_name TEXT, group_id TEXT, pg_name TEXT);
    CREATE TABLE ClusterCommunicationTime (step TEXT, rank_id INTEGER, hccl_op_name TEXT, group_name TEXT,
        start_timestamp REAL, elapsed_time REAL, transit_time REAL, wait_time REAL, synchronization_time REAL,
        idle_time REAL, synchronization_time_ratio REAL, wait_time_ratio REAL);
    CREATE TABLE ClusterCommunicationBandwidth (step TEXT, rank_id INTEGER, hccl_op_name TEXT, group_name TEXT,
        band_type TEXT, transit_size REAL, transit_time REAL, bandwidth REAL, large_packet_ratio NUMERIC,
        package_size REAL, count INTEGER, total_duration REAL);
    CREATE TABLE ClusterCommunicationMatrix (step TEXT, hccl_op_name TEXT, group_name TEXT, src_rank REAL, dst_rank REAL,
        transport_type TEXT, op_name TEXT, transit_size REAL, transit_time REAL, bandwidth REAL);
    CREATE TABLE HostInfo (hostUid TEXT, hostName TEXT);
    CREATE TABLE RankDeviceMap (rankId INTEGER, deviceId INTEGER, hostUid TEXT, profilePath TEXT);
    CREATE TABLE ClusterStepTraceTime (step TEXT, type TEXT, \"index\" TEXT, computing NUMERIC,
        communication_not_overlapped NUMERIC, overlapped NUMERIC, communication NUMERIC, free NUMERIC, stage NUMERIC,
        bubble NUMERIC, communication_not_overlapped_and_exclude_receive NUMERIC, preparing NUMERIC, dp_index INTEGER,
        pp_index INTEGER, tp_index INTEGER);";

pub fn write(folder: &Path, ranks: &[RankTables]) -> Result<()> {
    let database = UnnamedDatabase::new(SCHEMA)?;
    let groups = Groups::of(ranks);
    for row in groups.rows() {
        let values = (row.kind, as_cell(&row.members), row.hash, row.name, row.role);
        database.insert("CommunicationGroupMapping VALUES (?,?,?,?,?)", values)?;
    }
    for tables in ranks {
        for collective in tables.collectives.iter().chain(&totals_of(&tables.collectives)?) {
            write_collective(&database, tables.rank, collective)?;
        }
    }
    write_matrix(&database, ranks, &groups)?;
    write_steps(&database, &StepTable::of(ranks, &groups.stages()))?;
    write_origins(&database, ranks)?;
    write_arguments(&database, ranks)?;
    database.save(&folder.join(DATABASE_FILE))
}

fn write_collective(database: &UnnamedDatabase, rank: u32, collective: &Collective) -> Result<()> {
    let id = &collective.id;
    let measures = collective.measures()?;
    let or_zero = |name| measures.time(name).unwrap_or(0.0);
    let times = (
        &id.step,
        rank,
        id.name(),
        id.group(),
        or_zero(START),
        measures.time(ELAPSED),
        measures.time(TRANSIT),
        measures.time(WAIT),
        measures.time(SYNCHRONIZATION),
        measures.time(IDLE),
        or_zero(SYNCHRONIZATION_RATIO),
        or_zero(WAIT_RATIO),
    );
    database.insert("ClusterCommunicationTime VALUES (?,?,?,?,?,?,?,?,?,?,?,?)", times)?;

    for (kind, transport) in &measures.transports {
        for (size, (count, milliseconds)) in &transport.packets {
            let packets = (
                &id.step,
                rank,
                id.name(),
                id.group(),
                kind,
                transport.megabytes,
                transport.milliseconds,
                transport.bandwidth,
                transport.large_packet_ratio.unwrap_or(0.0),
                size.parse::<f64>().ok(),
                *count as i64,
                milliseconds,
            );
            database.insert(
                "ClusterCommunicationBandwidth VALUES (?,?,?,?,?,?,?,?,?,?,?,?)",
                packets,
            )?;
        }
    }
    Ok(())
}

fn write_matrix(database: &UnnamedDatabase, ranks: &[RankTables], groups: &Groups) -> Result<()> {
    for (id, cells) in matrix_of(ranks, |hash, position| groups.member_at(hash, position)) {
        for ((from, to), traffic) in cells {
            let values = (
                &id.step,
                id.name(),
                id.group(),
                from,
                to,
                traffic.transport,
                traffic.collective,
                traffic.megabytes,
                traffic.milliseconds,
                traffic.bandwidth,
            );
            database.insert("ClusterCommunicationMatrix VALUES (?,?,?,?,?,?,?,?,?,?)", values)?;
        }
    }
    Ok(())
}

fn write_steps(database: &UnnamedDatabase, table: &StepTable) -> Result<()> {
    for SummaryRow { subject, step } in &table.rows {
        let (kind, index, position) = match subject {
            Subject::Rank { rank, position } => ("rank", rank.to_string(), *position),
            Subject::Stage(ranks) => ("stage", as_cell(ranks), None),
        };
        let mut values: Vec<Value> = vec![step.step.clone().into(), kind.to_owned().into(), index.into()];
        values.extend(step.times.map(Value::from));
        values.extend([0, 1, 2].map(|axis| match position {
            Some(position) => Value::from(position[axis]),
            None if table.has_positions => Value::Text("NA".into()),
            None => Value::Integer(0),
        }));
        database.insert(
            "ClusterStepTraceTime VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
            params_from_iter(values),
        )?;
    }
    Ok(())
}

fn write_origins(database: &UnnamedDatabase, ranks: &[RankTables]) -> Result<()> {
    let mut hosts = BTreeSet::new();
    for tables in ranks {
        let Some(origin) = &tables.origin else { continue };
        if hosts.insert(&origin.host_uid) {
            database.insert("HostInfo VALUES (?,?)", (&origin.host_uid, &origin.host_name))?;
        }
        let values = (
            tables.rank,
            origin.device,
            &origin.host_uid,
            origin.folder.to_string_lossy(),
        );
        database.insert("RankDeviceMap VALUES (?,?,?,?)", values)?;
    }
    Ok(())
}

/// Writes Megatron's arguments, without the one that differs between ranks.
fn write_arguments(database: &UnnamedDatabase, ranks: &[RankTables]) -> Result<()> {
    let stated = ranks
        .iter()
        .find_map(|tables| tables.metadata["distributed_args"].as_object());
    let Some(mut arguments) = stated.cloned() else {
        return Ok(());
    };
    arguments.remove("rank");
    database.create_tables("CREATE TABLE ClusterBaseInfo (key TEXT, value TEXT)")?;
    database.insert(
        "ClusterBaseInfo VALUES ('distributed_args', ?)",
        [serde_json::to_string(&arguments)?],
    )
}
