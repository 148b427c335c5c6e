//! The titles and command lines here are those that the engines' sources give to their processes.

use std::collections::BTreeMap;

use tracer_analysis::model::{Rank, Role, World};

use super::catalogue::{Catalogue, catalogue, check};
use super::member::Member;
use super::numbering::number_worlds;
use super::server::{self, Placement, ServerId, TitledWorker};
use crate::target::{CommandLine, Trainer};

fn member_in(catalogue: &'static Catalogue, title: &str) -> Option<Member> {
    Member::recognise(catalogue, CommandLine::parse(title.as_bytes()), None)
}

fn role_in(catalogue: &'static Catalogue, title: &str) -> String {
    member_in(catalogue, title).map_or("none".into(), |member| {
        format!("{} {}", member.engine.name, member.role().name)
    })
}

/// The ranks of one server's workers on one host. Their titles are `prefix` and one word of `suffixes`.
fn ranks(prefix: &str, suffixes: &str, sizes: &[(&str, u32)]) -> String {
    let member = |suffix| member_in(catalogue(), &format!("{prefix}{suffix}")).unwrap();
    let members: Vec<Member> = suffixes.split(',').map(member).collect();
    let place = |member: &Member| Placement {
        server: ServerId {
            engine: "any",
            meeting_point: Vec::new(),
            local_id: 1,
        },
        parent: None,
        numbers: member.numbers.clone(),
        sizes: BTreeMap::from_iter(sizes.iter().map(|(name, size)| (name.to_string(), *size))),
    };
    let placements: Vec<Placement> = members.iter().map(place).collect();
    let workers: Vec<TitledWorker> = (members.iter().zip(&placements))
        .map(|(member, placement)| TitledWorker { member, placement })
        .collect();
    let text = |world: &World| world.rank.map_or("?".into(), |rank| rank.to_string());
    server::worlds(&workers)
        .iter()
        .map(text)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn each_engines_processes_get_their_roles() {
    let expected = [
        (
            "/env/bin/python3.11 /env/bin/vllm serve Qwen -tp 2",
            "vllm api_server",
        ),
        (
            "python -u -m vllm.entrypoints.openai.api_server",
            "vllm api_server",
        ),
        ("VLLM::APIServer_3", "vllm api_server"),
        ("VLLM::EngineCore", "vllm engine_core"),
        ("VLLM::DPEngineCore_1", "vllm engine_core"),
        ("VLLM::DPEngineCore_1_TP0", "vllm worker"),
        ("prefill::Worker_DP1_TP0_EP4", "vllm worker"),
        ("ray::RayWorkerWrapper.execute_model", "vllm worker"),
        ("sglang::scheduler_DP0_TP1_EP1", "sglang scheduler"),
        ("sglang::tokenizer_worker:41", "sglang tokenizer_worker"),
        ("./bin/mindieservice_daemon", "mindie api_server"),
        ("ray::WorkerDict.actor_rollout_update_actor", "verl trainer"),
        ("ray::TaskRunnerV1.run", "verl controller"),
        ("ray::Worker", "ray Worker"),
        ("ray::PolicyModelActor.fit", "ray PolicyModelActor"),
        ("ray::IDLE", "ray service"),
        ("sh -c vllm serve Qwen", "none"),
        ("grep VLLM::Worker", "none"),
        ("python train.py", "none"),
    ];
    for (title, role) in expected {
        assert_eq!(role_in(catalogue(), title), role, "{title}");
    }
}

#[test]
fn the_tensor_parallel_index_varies_fastest() {
    let titles = "_DP0_PP1_TP0,_DP0_PP0_TP1_EP1,_DP1_PP0_TP0,_DP1_PP1_TP1";
    assert_eq!(ranks("VLLM::Worker", titles, &[]), "2 1 4 7");
    assert_eq!(ranks("VLLM::EngineCore", "_DP1,_DP0", &[]), "1 0");
    assert_eq!(ranks("VLLM::EngineCore", "", &[]), "0");
}

#[test]
fn flags_give_the_sizes_that_one_host_does_not_show() {
    assert_eq!(ranks("VLLM::Worker", "_DP1_TP0,_DP1_TP1", &[("tp", 16)]), "16 17");
}

#[test]
fn a_worker_that_is_still_starting_has_no_rank() {
    assert_eq!(ranks("VLLM::Worker", ",", &[]), "? ?");
    assert_eq!(ranks("VLLM::Worker", ",_TP1", &[]), "? 1");
    assert_eq!(ranks("VLLM::Worker", "", &[("tp", 2)]), "?");
}

#[test]
fn sglangs_data_parallel_index_counts_only_between_replicas() {
    let ranks = |titles| ranks("sglang::scheduler", titles, &[]);
    assert_eq!(ranks("_DP0_TP0,_DP0_TP1,_DP1_TP2,_DP1_TP3"), "0 1 2 3");
    assert_eq!(ranks("_DP0_TP0,_DP0_TP1,_DP1_TP0,_DP1_TP1"), "0 1 2 3");
    assert_eq!(ranks("_DP1,_DP0"), "1 0");
}

#[test]
fn mindies_global_rank_goes_before_its_local_one() {
    let start = "/usr/bin/python3 /usr/bin/mindie_llm_backend --local_rank 1 --local_world_size 8 \
                 --npu_num_per_dp 8 --npu_device_id 5 --parent_pid 7";
    assert_eq!(ranks(start, "", &[]), "1");
    assert_eq!(ranks(start, " --global_rank 9 --global_world_size 16", &[]), "9");
    assert_eq!(member_in(catalogue(), start).unwrap().numbers["device"], 5);
}

#[test]
fn the_worlds_of_one_job_are_numbered_one_after_the_other_with_servers_last() {
    let places = [
        ("a", Some(1)),
        ("a", Some(0)),
        ("train", Some(1)),
        ("b", Some(0)),
        ("reward", None),
    ];
    let trainer = |((name, rank), pid): ((&str, Option<u32>), u32)| {
        let world = World {
            name: name.into(),
            rank,
            size: rank.map(|_| 2),
        };
        let role = Role {
            is_server: name.len() == 1,
            world,
            ..Role::default()
        };
        Trainer::for_tests(Rank {
            pid,
            role: Some(role),
            ..Rank::default()
        })
    };
    let mut trainers: Vec<Trainer> = places.into_iter().zip(1..).map(trainer).collect();
    number_worlds(&mut trainers);
    let ranks: Vec<u32> = trainers.iter().map(|trainer| trainer.rank.rank).collect();
    assert_eq!((ranks, trainers[0].world_size), (vec![4, 3, 1, 5, 2], Some(7)));
}

#[test]
fn a_users_file_adds_engines_and_adds_to_built_in_ones() {
    let text = "[[engine.vllm.process]]\ntitle = '^VLLM::Worker_TP0$'\nrole = 'first'\nkind = 'worker'\n\
                [[engine.own.process]]\ntitle = '^ray::Own'\nrole = 'judge'\nkind = 'controller'";
    check(text).unwrap();
    let extended = Box::leak(Box::new(Catalogue::with(&[text.into()]).unwrap()));
    let roles = ["VLLM::Worker_TP0", "VLLM::Worker_TP1", "ray::Own"].map(|title| role_in(extended, title));
    assert_eq!(roles, ["vllm first", "vllm worker", "own judge"]);
}

#[test]
fn mistakes_in_a_users_file_are_named() {
    let error = |rest: &str| {
        format!(
            "{:#}",
            check(&format!("[[engine.a.process]]\n{rest}")).unwrap_err()
        )
    };
    assert!(error("kind = 'worker'\nrole = 'a'").contains("process 1 of the engine a has no title"));
    assert!(error("kind = 'worker'\ntitle = 'a'").contains("has no role"));
    assert!(error("kind = 'worker'\ntitle = '('").contains("line 3"));
    assert!(error("kind = 'boss'").contains("expected one of `worker`"));
    assert!(
        check("# nothing")
            .unwrap_err()
            .to_string()
            .contains("describes no engine")
    );
}
