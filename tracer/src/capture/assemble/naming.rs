//! Names each kernel by the type of its operator, and says what it is for.
//!
//! MSPTI has no symbol for a kernel that was launched without a handle, as some of the AI CPU's are, or for one whose
//! symbol was announced to an earlier profiler. Such a kernel is named by its launch, or else by its operator.

use foldhash::HashMap;
use tracer_analysis::model::event::Role;
use tracer_analysis::model::kernels::{self, Purpose};
use tracer_analysis::model::{Name, Slice, Spans, key, name};

use super::launches::Launch;

/// The name of a kernel that has none, or that MSPTI reported with another kernel's.
pub const UNIDENTIFIED: Name = name!("(unidentified kernel)");

/// What a kernel's launch says of it.
#[derive(Clone, Default)]
pub struct Origin {
    name: Option<Name>,
    operator: Option<Name>,
    in_collective: bool,
}

/// The same few names come again and again, so each is read once.
#[derive(Default)]
pub struct Naming {
    types: HashMap<Name, (Name, Purpose)>,
    operators: HashMap<Name, Option<Name>>,
}

impl Origin {
    /// For a further kernel that the same call put ahead of its own.
    pub fn of_companion(&self) -> Self {
        Self {
            name: None,
            ..self.clone()
        }
    }
}

impl Naming {
    pub fn origin_of(&mut self, launch: &Launch) -> Origin {
        let host = launch.host.as_ref();
        let in_label = |label: &Name| {
            let read = |label: &Name| kernels::launch_parts(label).map(|(operator, _)| operator.into());
            self.operators
                .entry(label.clone())
                .or_insert_with_key(read)
                .clone()
        };
        Origin {
            name: launch
                .label
                .clone()
                .or_else(|| host.filter(|it| it.role != Role::Operator)?.name.clone()),
            operator: host
                .and_then(|it| it.operator.clone())
                .or_else(|| launch.label.as_ref().and_then(in_label)),
            in_collective: launch.is_collective
                || launch.is_for_collective
                || host.is_some_and(|host| host.in_collective),
        }
    }

    /// Takes a kernel that has MSPTI's symbol for its name. Returns whether it has a name then.
    pub fn describe(&mut self, kernel: &mut Slice, origin: &Origin) -> bool {
        let symbol = std::mem::replace(&mut kernel.name, UNIDENTIFIED);
        let known = Some(&symbol)
            .filter(|it| !it.is_empty())
            .or(origin.name.as_ref())
            .or(origin.operator.as_ref());
        let mut purpose = Purpose::Computing;
        if let Some(known) = known {
            let read = |name: &Name| (kernels::type_in(name).into(), Purpose::of_name(name));
            (kernel.name, purpose) = self.types.entry(known.clone()).or_insert_with_key(read).clone();
        }
        let is_named = known.is_some();
        if origin.in_collective {
            Purpose::Communication
        } else {
            purpose
        }
        .mark(kernel);
        if !symbol.is_empty() && symbol != kernel.name {
            kernel.args.push((key::SYMBOL, symbol.into()));
        }
        kernel.args.extend(
            origin
                .operator
                .clone()
                .map(|operator| (key::OPERATOR, operator.into())),
        );
        is_named || origin.in_collective
    }
}

/// A fused operator's server on the AI CPU has no name, and in a graph no launch either. It runs beside that operator.
/// Returns how many there were.
pub fn find_servers(slices: &mut [Slice]) -> u64 {
    let fused: Spans = slices
        .iter()
        .filter(|it| it.is_fused())
        .map(|it| (it.start, it.end))
        .collect();
    let is_server = |it: &&mut Slice| {
        it.name == UNIDENTIFIED
            && it.is_computing()
            && it
                .text(key::KERNEL_TYPE)
                .is_some_and(|core| &**core == kernels::AI_CPU)
            && fused.within((it.start, it.end)).next().is_some()
    };
    slices
        .iter_mut()
        .filter(is_server)
        .map(|server| Purpose::Fused.mark(server))
        .count() as u64
}
