//! The advice on operators, for real transformers models.

use harness::{Host, Job, require};

use super::*;

#[test]
fn the_sequences_with_a_fused_form_are_counted_in_real_models_and_compared_by_shape() {
    require!(Root, Stacks);
    let host = Host::boot("node");
    let job = Job::script("stacks/bin/python", "profiled_models.py", "llama gpt2")
        .offline(false)
        .inside(&host)
        .spawn();
    assert!(job.process().wait().success());
    let trace = |name: &str| job.directory().join(format!("{name}.json"));
    let counts = |name: &str| -> Vec<(String, u64)> {
        let result = run("report --json", &[&trace(name)]).json();
        let times: Vec<f64> = items(&result["fusions"])
            .iter()
            .map(|row| row["total_us"].as_f64().unwrap())
            .collect();
        assert!(times.is_sorted_by(|first, second| first >= second), "{times:?}");
        let count = |row: &Value| {
            (
                row["name"].as_str().unwrap().split(':').next().unwrap().into(),
                row["count"].as_u64().unwrap(),
            )
        };
        let mut counts: Vec<(String, u64)> = items(&result["fusions"]).iter().map(count).collect();
        counts.sort();
        counts
    };
    let expected = |counts: &[(&str, u64)]| {
        Vec::from_iter(counts.iter().map(|(name, count)| (name.to_string(), *count)))
    };

    // Each model has two layers, and runs one step.
    let llama = [
        ("Adam", 1),
        ("RMS norm", 5),
        ("SwiGLU", 2),
        ("attention", 2),
        ("rotary embedding", 4),
    ];
    assert_eq!(counts("llama"), expected(&llama));
    assert_eq!(
        counts("gpt2"),
        expected(&[
            ("Adam", 1),
            ("GELU", 2),
            ("add and layer norm", 4),
            ("attention", 2)
        ])
    );

    let options = "compare --json --top 1000 --by-shape --name-map aten::mm=product,aten::addmm=product";
    let compared = run(options, &[&trace("llama"), &trace("gpt2")]).json();
    let names: Vec<&str> = items(&compared["host_operators"])
        .iter()
        .map(|row| row["name"].as_str().unwrap())
        .collect();
    assert!(
        names.iter().any(|name| name.starts_with("product [")),
        "{names:?}"
    );
    assert!(
        !names.iter().any(|name| name.starts_with("aten::mm ")),
        "{names:?}"
    );
}
