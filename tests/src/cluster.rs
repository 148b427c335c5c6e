//! Hosts on one bridge: `front`, where the user is, and `node1` onwards.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::host::USER;
use crate::{Host, Job, Process, Stream, Tracer, now, scratch_directory, settings};

pub struct Cluster {
    pub front: Host,
    pub nodes: Vec<Host>,
    daemons: Vec<Process>,
    /// Holds a copy of the binary that any user may run.
    directory: TempDir,
}

impl Cluster {
    /// The name `nowhere` has an address at which nothing answers.
    pub fn boot(nodes: usize) -> Self {
        let (front, directory) = (Host::boot("front"), scratch_directory());
        let nodes: Vec<Host> = (1..=nodes)
            .map(|number| Host::boot(&format!("node{number}")))
            .collect();
        front.run("ip link add hub type bridge; ip address add 10.77.0.100/24 dev hub; ip link set hub up");
        let mut names = String::from("127.0.0.1 localhost\n10.77.0.100 front\n10.77.0.99 nowhere\n");
        for (node, number) in nodes.iter().zip(1..) {
            let (near, far) = (front.first_pid(), node.first_pid());
            // Only from here are both hosts' processes seen.
            let cable =
                format!("--target {near} --net ip link add to{number} type veth peer name eth0 netns {far}");
            Process::output_of(std::process::Command::new("nsenter").args(cable.split(' ')));
            front.run(&format!("ip link set to{number} master hub up"));
            node.run(&format!(
                "ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up"
            ));
            names += &format!("10.77.0.{number} {}\n", node.name);
        }
        nodes
            .iter()
            .chain([&front])
            .for_each(|host| host.write("/run/hosts", &names));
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
                lines.iter().find(|it| it.contains("listening")).map(drop)
            });
            self.daemons.push(sshd);
        }
        self
    }

    /// Starts one job of the native trainer with so many ranks on each node. Returns them in order of rank.
    pub fn start_job(&self, ranks_a_node: usize, arguments: &str) -> Vec<Job> {
        let (size, run) = (ranks_a_node * self.nodes.len(), now().to_string());
        let start = |rank: usize| {
            let job = Job::trainer(arguments)
                .inside(&self.nodes[rank / ranks_a_node])
                .as_rank(rank, size, &run);
            job.env("MASTER_ADDR", "node1")
                .env("LOCAL_RANK", (rank % ranks_a_node).to_string())
                .spawn()
        };
        let ranks: Vec<Job> = (0..size).map(start).collect();
        ranks.iter().for_each(|rank| rank.wait_until_steps(1));
        ranks
    }

    pub fn binary(&self) -> PathBuf {
        self.directory.path().join("npu-trace")
    }

    /// npu-trace, run on `front` by a user who is not root.
    pub fn tracer(&self, arguments: &str) -> Tracer {
        Tracer::new(arguments)
            .of(self.binary())
            .under(&self.front.user_entrance())
    }
}
