//! `list` finds the workers of an engine, with their ranks and roles.

use harness::{Server, Tracer, require};

use super::{RayCluster, result_of, rows};

const WORKERS: [&str; 2] = ["0 worker VLLM::Worker_TP0", "1 worker VLLM::Worker_TP1"];
const KEYS: [&str; 3] = ["rank", "role", "title"];

#[test]
fn a_servers_workers_get_the_ranks_in_their_titles_and_not_an_inherited_one() {
    require!(Root, Torch, Setproctitle);
    let server = Server::tree(&[("RANK", "5"), ("WORLD_SIZE", "8")]);

    for pid in [server.pid(), server.pid_of("VLLM::EngineCore")] {
        assert_eq!(rows(&result_of("list", pid)["trainers"], &KEYS), WORKERS);
    }
    let one = result_of("list", server.pid_of("VLLM::Worker_TP1"));
    assert_eq!(rows(&one["trainers"], &KEYS), WORKERS[1..]);
    let all = Tracer::new("list --json --all --ranks 1").under(&server.host.command_prefix());
    let all = all.run().expect_status(0).json();
    assert_eq!(rows(&all["trainers"], &KEYS), WORKERS[1..]);
    assert_eq!(rows(&all["controllers"], &["role"]), ["driver", "engine_core"]);

    let own = "[[engine.vllm.process]]\ntitle = '_TP(?<rank>\\d+)$'\nrole = 'shard'\nkind = 'worker'";
    let extended = Tracer::new(&format!("list --json --engines own.toml --pid {}", server.pid()));
    let extended = extended.with_file("own.toml", own).run().expect_status(0).json();
    assert_eq!(
        rows(&extended["trainers"], &["rank", "engine", "role"]),
        ["0 vllm shard", "1 vllm shard"]
    );
}

#[test]
#[ignore = "slow tier"]
fn a_driver_stands_for_its_actors_although_they_are_children_of_the_raylet() {
    require!(Root, Cluster, Ray);
    let cluster = RayCluster::start();
    let expected = ["0 Policy", "1 Policy", "2 Critic", "3 Critic"];

    let result = result_of("list", cluster.driver.process().child());
    assert_eq!(rows(&result["trainers"], &["rank", "role"]), expected);
    let mut controllers = rows(&result["controllers"], &["role"]);
    controllers.sort();
    assert_eq!(controllers, ["Judge", "driver"]);

    let all = Tracer::new("list --json --all").under(&cluster.host.command_prefix());
    assert_eq!(rows(&all.run().json()["trainers"], &["rank", "role"]), expected);
}

#[test]
#[ignore = "slow tier"]
fn data_parallel_workers_of_real_vllm_get_their_ranks_from_their_engine_cores() {
    require!(Root, Vllm);
    let server = Server::vllm("-dp 2");
    let expected = ["0 worker VLLM::Worker", "1 worker VLLM::Worker"];

    for pid in [server.pid(), server.pid_of("VLLM::APIServer_1")] {
        assert_eq!(rows(&result_of("list", pid)["trainers"], &KEYS), expected);
    }
    let second = result_of("list", server.pid_of("VLLM::EngineCore_DP1"));
    assert_eq!(rows(&second["trainers"], &KEYS), expected[1..]);
}
