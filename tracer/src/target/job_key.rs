//! What identifies the job that a trainer belongs to.

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::process::Process;
use super::{rank_table, rank_variables};

const ADDRESS_VARIABLES: [&str; 2] = ["MASTER_ADDR", "MS_SCHED_HOST"];
const PORT_VARIABLES: [&str; 2] = ["MASTER_PORT", "MS_SCHED_PORT"];
/// Ranks that have no master address are of one job if they agree in these variables.
const LAUNCH_VARIABLES: [&str; 4] = [
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "SLURM_STEP_ID",
];

/// What the ranks of one job have in common.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct JobKey {
    /// The name that users see. Two jobs can have the same name.
    name: String,
    /// Values that all ranks of the job share, on every host: the port, the run id, the world size and the like.
    pub(super) attributes: Vec<String>,
    /// The master address or the launch's name, if it means the same on every host.
    pub(super) address: Option<String>,
    /// Without such an address, the network namespace or process group that identifies the job on its own host.
    local_id: Option<u64>,
    /// Ray has named the job, so equal keys are one job even if ranks repeat.
    pub(super) is_of_ray: bool,
}

impl JobKey {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn of(process: &Process, environment: &Environment, process_group: i32) -> Self {
        let network = process.network_namespace();
        Self::from_variables(environment, network, process_group.unsigned_abs().into())
    }

    /// The key of all that one driver of Ray has started.
    pub(super) fn of_ray(session: &str, job_id: &str) -> Self {
        Self {
            name: format!("ray-{job_id}"),
            attributes: vec!["ray".into(), job_id.into()],
            address: Some(session.into()),
            local_id: None,
            is_of_ray: true,
        }
    }

    /// The key of a server. Its parts on other hosts are recognised by `attributes`, and by having other ranks.
    pub(super) fn of_server(name: String, attributes: Vec<String>, local_id: u64) -> Self {
        Self {
            name,
            attributes,
            address: None,
            local_id: Some(local_id),
            is_of_ray: false,
        }
    }

    pub(super) fn from_variables(environment: &Environment, network: u64, process_group: u64) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| environment.get(name));
        let slurm = environment.get("SLURM_JOB_ID");
        let size = rank_variables::world_size(environment).map(|size| size.to_string());
        let attributes = |own: &[Option<&str>]| {
            own.iter()
                .chain([&slurm, &size.as_deref()])
                .map(|value| value.unwrap_or_default().into())
                .collect()
        };
        if let Some((address, port)) = first(&ADDRESS_VARIABLES).zip(first(&PORT_VARIABLES)) {
            let is_local = address.starts_with("127.") || ["localhost", "::1", "0.0.0.0"].contains(&address);
            return Self {
                name: format!("{address}:{port}"),
                attributes: attributes(&[Some(port), environment.get("TORCHELASTIC_RUN_ID")]),
                address: (!is_local).then(|| address.into()),
                local_id: is_local.then_some(network),
                is_of_ray: false,
            };
        }
        let launch = first(&LAUNCH_VARIABLES);
        let table = first(&rank_table::VARIABLES);
        let name = match (slurm, launch, table) {
            (Some(id), ..) => format!("slurm-{id}"),
            (_, Some(launch), _) => format!("mpi-{launch}"),
            (.., Some(table)) => table.into(),
            _ => format!("group-{process_group}"),
        };
        let is_shared = slurm.or(launch).or(table).is_some();
        let address = is_shared.then(|| name.clone());
        Self {
            name,
            attributes: attributes(&[launch, table]),
            address,
            local_id: (!is_shared).then_some(process_group),
            is_of_ray: false,
        }
    }
}
