//! Finds the optimizers of a training loop: in its variables, or in a container that one of them holds.

use std::collections::BTreeSet;

use crate::sources::stacks::PythonReader;
use crate::sources::stacks::python::PythonFrame;

const MAX_OBJECTS: usize = 4096;
/// A container with more items than this is taken to hold data, and not optimizers.
const MAX_CONTAINER_ITEMS: usize = 16;
/// How many wrappers, each with an attribute `optimizer`, may lie around an optimizer.
const MAX_WRAPPERS: usize = 4;

/// The variables of the user's own calls, the attributes of their `self`, and their modules' variables.
fn variables(python: &PythonReader, calls: &[PythonFrame]) -> Vec<u64> {
    let mut found = Vec::new();
    let mut modules = BTreeSet::new();
    // The outermost frames come first, because they hold the loop.
    for call in calls.iter().rev().filter(|call| call.frame.is_user_code()) {
        let locals = python.locals(call);
        if let Some(first_argument) = locals.first() {
            found.extend(python.attributes(*first_argument));
        }
        found.extend(locals);
        if let Some(globals) = python.globals(call)
            && modules.insert(globals)
        {
            found.extend(python.items(globals));
        }
    }
    found.truncate(MAX_OBJECTS);
    found
}

/// The objects of any of these classes, among the variables and the items of the small containers that they hold.
fn instances(python: &PythonReader, calls: &[PythonFrame], classes: &[&str]) -> BTreeSet<u64> {
    let variables = variables(python, calls);
    let items = variables
        .iter()
        .map(|variable| python.items(*variable))
        .filter(|items| items.len() <= MAX_CONTAINER_ITEMS)
        .flatten()
        .take(MAX_OBJECTS);
    let mut objects: BTreeSet<u64> = items.chain(variables.iter().copied()).collect();
    objects.retain(|object| {
        python
            .classes(*object)
            .iter()
            .any(|class| classes.contains(&class.as_str()))
    });
    objects
}

/// The optimizers that there are, without their wrappers.
fn unwrapped(python: &mut PythonReader, calls: &[PythonFrame]) -> Vec<u64> {
    let mut found = Vec::new();
    for mut object in instances(python, calls, &["Optimizer", "DeepSpeedEngine"]) {
        for _ in 0..MAX_WRAPPERS {
            object = python.attribute(object, "optimizer").unwrap_or(object);
        }
        found.push(object);
    }
    found
}

/// How many different optimizers there are. Wrappers of one optimizer share its `param_groups`, and count once.
pub fn count(python: &mut PythonReader, calls: &[PythonFrame]) -> usize {
    let optimizers = unwrapped(python, calls).into_iter();
    let parameter_groups = optimizers.filter_map(|optimizer| python.attribute(optimizer, "param_groups"));
    parameter_groups.collect::<BTreeSet<u64>>().len()
}

/// Whether any optimizer is torch's. Some of MindSpore's have the same class name, and `param_groups` too.
pub fn has_one_of_torch(python: &mut PythonReader, calls: &[PythonFrame]) -> bool {
    let mut optimizers = unwrapped(python, calls).into_iter();
    optimizers.any(|optimizer| python.attribute(optimizer, "_zero_grad_profile_name").is_some())
}

/// The address of a DeepSpeed engine that has an optimizer.
pub fn engine(python: &mut PythonReader, calls: &[PythonFrame]) -> Option<u64> {
    instances(python, calls, &["DeepSpeedEngine"])
        .into_iter()
        .find(|engine| {
            let optimizer = python
                .attribute(*engine, "optimizer")
                .and_then(|wrapper| python.attribute(wrapper, "optimizer"));
            optimizer.is_some_and(|optimizer| python.attribute(optimizer, "param_groups").is_some())
        })
}
