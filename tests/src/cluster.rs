//! Hosts on one bridge: `front`, where the user is, and `node1` onwards.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::host::USER;
use crate::{Host, Job, Process, Stream, Tracer, now, scratch_directory, settings};

/// Several test hosts on one network.
pub struct Cluster {
    /// The host on which the user runs npu-trace.
    pub front: Host,
    pub nodes: Vec<Host>,
    daemons: Vec<Process>,
    /// Holds a copy of the binary that any user may run.
    directory: TempDir,
}

impl Cluster {
    /// Boots `front` and this many nodes. The name `nowhere` gets an address at which nothing answers.
    pub fn boot(nodes: usize) -> Self {
        let front = Host::boot("front");
        let directory = scratch_directory();
        let nodes: Vec<Host> = (1..=nodes)
            .map(|number| Host::boot(&format!("node{number}")))
            .collect();
        front.run("ip link add hub type bridge; ip address add 10.77.0.100/24 dev hub; ip link set hub up");
        let mut hosts_file = String::from("127.0.0.1 localhost\n10.77.0.100 front\n10.77.0.99 nowhere\n");
        for (node, number) in nodes.iter().zip(1..) {
            let front_pid = front.first_pid();
            let node_pid = node.first_pid();
            // Only from here are both hosts' processes seen.
            let add_link = format!(
                "--target {front_pid} --net ip link add to{number} type veth peer name eth0 netns {node_pid}"
            );
            Process::output_of(std::process::Command::new("nsenter").args(add_link.split(' ')));
            front.run(&format!("ip link set to{number} master hub up"));
            node.run(&format!(
                "ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up"
            ));
            hosts_file += &format!("10.77.0.{number} {}\n", node.name);
        }
        for host in nodes.iter().chain([&front]) {
            host.write("/run/hosts", &hosts_file);
        }
        fs::copy(settings::tracer(), directory.path().join("npu-trace")).unwrap();
        Self {
            front,
            nodes,
            daemons: Vec::new(),
            directory,
        }
    }

    /// Starts sshd on every node. The user's own configuration on `front` names its port, and the key.
    pub fn with_ssh(mut self) -> Self {
        let key = self.front.run(&format!(
            "cd /run/home; mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/cluster; cat .ssh/cluster.pub
             printf 'Port 2022\\nIdentityFile ~/.ssh/cluster\\nStrictHostKeyChecking accept-new\\n' >.ssh/config
             chown -R {USER} .ssh"
        ));
        for node in &self.nodes {
            node.write("/etc/ssh/keys", &key);
            let settings = "-o Port=2022 -o AuthorizedKeysFile=/etc/ssh/keys -o StrictModes=no -h /run/key";
            let script = format!(
                "ssh-keygen -q -t ed25519 -N '' -f /run/key; exec /usr/sbin/sshd -De -f /dev/null {settings}"
            );
            let sshd = node.spawn(&script);
            sshd.wait_for(Stream::Stderr, "that it listens", |lines| {
                lines.iter().find(|line| line.contains("listening")).map(drop)
            });
            self.daemons.push(sshd);
        }
        self
    }

    /// Starts one job of the native trainer with so many ranks on each node. Returns them in order of rank.
    pub fn start_job(&self, ranks_per_node: usize, arguments: &str) -> Vec<Job> {
        let size = ranks_per_node * self.nodes.len();
        let run = now().to_string();
        let start = |rank: usize| {
            let job = Job::trainer(arguments)
                .inside(&self.nodes[rank / ranks_per_node])
                .as_rank(rank, size, &run);
            job.env("MASTER_ADDR", "node1")
                .env("LOCAL_RANK", (rank % ranks_per_node).to_string())
                .spawn()
        };
        let ranks: Vec<Job> = (0..size).map(start).collect();
        for rank in &ranks {
            rank.wait_until_steps(1);
        }
        ranks
    }

    /// The path of a copy of npu-trace that any user may run.
    pub fn binary(&self) -> PathBuf {
        self.directory.path().join("npu-trace")
    }

    /// npu-trace, run on `front` by a user who is not root.
    pub fn tracer(&self, arguments: &str) -> Tracer {
        Tracer::new(arguments)
            .with_binary(self.binary())
            .under(&self.front.user_command_prefix())
    }
}
