//! Finds circles of imports among the entries of a folder: its files, and each subfolder as a whole.

use std::collections::{BTreeMap, BTreeSet};

use super::parse::MentionKind;
use super::resolve::{Import, Target};

/// For each entry of one folder, the entries that it imports, each with the imports that say so.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, BTreeSet<String>>>;

/// A message names this many imports for each step of a circle.
const MAX_EXAMPLES: usize = 4;

pub fn find_faults(imports: &[Import]) -> Vec<String> {
    let mut faults = Vec::new();
    for (folder, graph) in graphs_by_folder(imports) {
        let circles: BTreeSet<_> = graph.keys().map(|entry| circle_through(&graph, entry)).collect();
        for circle in circles.iter().filter(|circle| !circle.is_empty()) {
            faults.push(describe(&folder, &graph, circle));
        }
    }
    faults
}

fn graphs_by_folder<'a>(imports: &[Import<'a>]) -> BTreeMap<String, Graph<'a>> {
    let mut graphs = BTreeMap::<String, Graph>::new();
    for import in imports.iter().filter(|import| !import.mention.is_test) {
        let Target::Item { name, file } = &import.target else {
            continue;
        };
        // The import belongs to the folder in which the two files' paths part.
        let mut folder = String::new();
        for (from, to) in import.file.split('/').zip(file.split('/')) {
            if from == to {
                folder += &format!("{from}/");
                continue;
            }
            // A folder that only offers a child's item to others does not use it.
            let is_offer =
                import.mention.kind == MentionKind::ReExport && matches!(from, "mod.rs" | "lib.rs");
            if !is_offer {
                let edges = graphs.entry(folder).or_default().entry(from).or_default();
                edges.entry(to).or_default().insert(name.clone());
            }
            break;
        }
    }
    graphs
}

/// The entries that `start` reaches, and that reach `start`. There are none unless it is in a circle.
fn circle_through<'a>(graph: &Graph<'a>, start: &str) -> BTreeSet<&'a str> {
    let mut entries = reachable(graph, start);
    entries.retain(|entry| reachable(graph, entry).contains(start));
    entries
}

fn reachable<'a>(graph: &Graph<'a>, start: &str) -> BTreeSet<&'a str> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(entry) = pending.pop() {
        for &next in graph.get(entry).into_iter().flat_map(BTreeMap::keys) {
            if reached.insert(next) {
                pending.push(next);
            }
        }
    }
    reached
}

fn describe(folder: &str, graph: &Graph, circle: &BTreeSet<&str>) -> String {
    let mut text = format!("{folder} has a circle of imports:");
    for from in circle {
        for (to, names) in graph[from].iter().filter(|(to, _)| circle.contains(*to)) {
            let examples: Vec<&str> = names.iter().take(MAX_EXAMPLES).map(String::as_str).collect();
            text += &format!("\n    {from} -> {to} ({})", examples.join(", "));
        }
    }
    text
}
