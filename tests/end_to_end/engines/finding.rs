//! `list` finds the workers of an engine, with their ranks and roles.

use harness::{Server, Tracer, require};

use super::{result_of, rows};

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
