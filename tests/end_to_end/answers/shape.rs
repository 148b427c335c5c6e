//! The layout, the communication matrix and the MFU of captures from real Ascend machines.

use harness::require;
use serde_json::json;

use super::*;

const MATRIX_FILE: &str = "communication_matrix.json";

#[test]
fn a_language_model_has_its_layout_and_the_flops_of_its_shapes() {
    require!(RealData);
    let capture = real("pipeline-llm");
    let ours = run("report --json", &[&capture]).json();

    let degrees = ["tensor", "pipeline", "data", "expert", "context"].map(|name| &ours["layout"][name]);
    assert_eq!(json!(degrees), json!([1, 2, 2, 1, 1]));
    assert_eq!(
        ours["mfu"]["chip"],
        json!({"name": null, "cores": 20, "megahertz": 1650})
    );
    assert_eq!(ours["mfu"]["counted_share"], 1.0);

    // Each stage has 14 layers and two micro-batches of 4,096 tokens. Only one of the two has the vocabulary.
    let tokens = 4096.0;
    let weights_of_layer = 1024.0 * (4096.0 + 2048.0 + 6144.0 + 3072.0);
    let causal_attention = 7.0 * tokens * tokens * 2048.0;
    let layers = 28.0 * (6.0 * tokens * weights_of_layer + causal_attention);
    let vocabulary = 2.0 * 6.0 * tokens * 1024.0 * 151_936.0;
    assert_eq!(ours["mfu"]["flops_per_step"], layers + vocabulary / 2.0);

    let given = run("report --json --peak-tflops 100", &[&capture]).json();
    let rate = ours["mfu"]["flops_per_s"].as_f64().unwrap();
    assert!((given["mfu"]["mfu"].as_f64().unwrap() - rate / 100e12).abs() < 1e-9);
}

#[test]
fn the_model_of_an_all_reduce_agrees_with_the_links_that_the_vendor_measured() {
    require!(RealData);
    let (_guard, copy) = copy_of("alexnet-text-level1");
    let first_link = || {
        let matrix = report(&copy)["communication_matrix"].clone();
        (
            matrix["source"].clone(),
            matrix["cells"][0]["bytes"].as_f64().unwrap(),
        )
    };
    assert_eq!(first_link(), (json!("measured"), 61_210_624.0));

    // The capture has two ranks of eight, and does not list their group.
    let communicator = report(&copy)["communicators"][0]["name"].clone();
    let members: Vec<u32> = (0..8).collect();
    let metadata =
        json!({"parallel_group_info": {communicator.as_str().unwrap(): {"global_ranks": members}}});
    for rank in entries(&copy) {
        fs::remove_file(rank.join(OUTPUT).join(MATRIX_FILE)).unwrap();
        fs::write(rank.join("profiler_metadata.json"), metadata.to_string()).unwrap();
    }
    let (source, bytes) = first_link();
    assert_eq!(source, "modelled");
    assert!((bytes / 61_210_624.0 - 1.0).abs() < 0.01, "{bytes}");
}

#[test]
fn a_database_gives_the_chip_although_it_names_only_the_family() {
    require!(RealData);
    let mfu = report(&real(DB))["mfu"].clone();
    assert_eq!(
        mfu["chip"],
        json!({"name": "Ascend910B", "cores": 24, "megahertz": 1800})
    );
    assert_eq!(mfu["lower_bound"], true, "convolutions are not counted");
}
