//! The optimizers that a training loop has at hand: in its variables, or one step from them.

use std::collections::BTreeSet;

use crate::sources::stacks::Python;
use crate::sources::stacks::python::Activation;

const MAX_OBJECTS: usize = 4096;
const MAX_WRAPPERS: usize = 4;

/// Each with its classes. The outermost frames come first, as they hold the loop.
fn objects(python: &Python, calls: &[Activation]) -> Vec<(u64, Vec<String>)> {
    let (mut found, mut modules) = (Vec::new(), BTreeSet::new());
    for call in calls.iter().rev().filter(|it| it.frame.is_users()) {
        let locals = python.locals(call);
        found.extend(
            locals
                .first()
                .map(|it| python.attributes(*it))
                .unwrap_or_default(),
        );
        found.extend(locals);
        found.extend(
            python
                .globals(call)
                .filter(|it| modules.insert(*it))
                .map(|it| python.items(it))
                .unwrap_or_default(),
        );
    }
    found.truncate(MAX_OBJECTS);
    let items = found
        .iter()
        .map(|it| python.items(*it))
        .filter(|it| it.len() <= 16);
    let all: BTreeSet<u64> = items
        .flatten()
        .take(MAX_OBJECTS)
        .chain(found.iter().copied())
        .collect();
    all.into_iter().map(|it| (it, python.classes(it))).collect()
}

pub fn count(python: &mut Python, calls: &[Activation]) -> usize {
    let mut found = BTreeSet::new();
    for (mut object, classes) in objects(python, calls) {
        if !classes
            .iter()
            .any(|it| ["Optimizer", "DeepSpeedEngine"].contains(&it.as_str()))
        {
            continue;
        }
        for _ in 0..MAX_WRAPPERS {
            object = python.attribute(object, "optimizer").unwrap_or(object);
        }
        found.extend(python.attribute(object, "param_groups"));
    }
    found.len()
}

/// The DeepSpeed engine that has an optimizer.
pub fn engine(python: &mut Python, calls: &[Activation]) -> Option<u64> {
    let engines = objects(python, calls)
        .into_iter()
        .filter(|it| it.1.iter().any(|it| it == "DeepSpeedEngine"));
    engines.map(|it| it.0).find(|engine| {
        let optimizer = python
            .attribute(*engine, "optimizer")
            .and_then(|it| python.attribute(it, "optimizer"));
        optimizer.is_some_and(|it| python.attribute(it, "param_groups").is_some())
    })
}
