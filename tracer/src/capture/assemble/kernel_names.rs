//! Names each kernel by the type of its operator, and says whether it computes or communicates.
//!
//! The name comes from MSPTI's symbol for the kernel. There is no symbol for a kernel that was launched
//! without a handle, as some of the AI CPU's are, or for one whose symbol was announced to an earlier
//! profiler. Such a kernel is named by its launch, or else by its operator. If neither has a name, it is
//! [`UNIDENTIFIED`].

use std::mem;

use tracer_analysis::model::event::ProbeRole;
use tracer_analysis::model::kernels::{self, Purpose};
use tracer_analysis::model::{Name, NameCache, Names, Slice, Spans, key, name};

use super::launch::Launch;

/// The name of a kernel that has none, or that MSPTI reported with another kernel's.
pub const UNIDENTIFIED: Name = name!("(unidentified kernel)");

/// What a kernel's launch says about the kernel.
#[derive(Clone, Default)]
pub struct KernelOrigin {
    name: Option<Name>,
    operator: Option<Name>,
    in_collective: bool,
}

/// What a kernel's symbol says about the kernel.
struct KernelType {
    name: Name,
    purpose: Purpose,
}

/// Names kernels. The same few symbols and labels come again and again, so it parses each only once.
#[derive(Default)]
pub struct KernelNamer {
    type_by_symbol: NameCache<KernelType>,
    operator_by_label: NameCache<Option<Name>>,
    names: Names,
}

impl KernelOrigin {
    /// The origin of a further kernel that the same call launched ahead of its own. The launch's name is not
    /// that kernel's.
    pub fn for_extra_kernel(&self) -> Self {
        Self {
            name: None,
            ..self.clone()
        }
    }
}

impl KernelNamer {
    pub fn origin_of(&mut self, launch: &Launch) -> KernelOrigin {
        let call = launch.enclosing_call.as_ref();
        let name_in_call = || call.filter(|call| call.role != ProbeRole::Operator)?.name.clone();
        let operator_of_call = call.and_then(|call| call.operator.clone());
        KernelOrigin {
            name: launch.label.clone().or_else(name_in_call),
            operator: operator_of_call.or_else(|| self.operator_in(launch.label.as_ref()?)),
            in_collective: launch.is_collective
                || launch.is_for_collective
                || call.is_some_and(|call| call.in_collective),
        }
    }

    fn operator_in(&mut self, label: &Name) -> Option<Name> {
        let parse = |label: &Name| kernels::launch_parts(label).map(|(operator, _)| self.names.get(operator));
        self.operator_by_label.get(label, parse).clone()
    }

    fn type_of(&mut self, symbol: &Name) -> &KernelType {
        self.type_by_symbol.get(symbol, |symbol| KernelType {
            name: self.names.get(kernels::type_in(symbol)),
            purpose: Purpose::of_name(symbol),
        })
    }

    /// Renames a kernel whose name is MSPTI's symbol, and adds its purpose and operator. Returns whether
    /// anything is known about what the kernel does.
    pub fn describe(&mut self, kernel: &mut Slice, origin: &KernelOrigin) -> bool {
        let symbol = mem::replace(&mut kernel.name, UNIDENTIFIED);
        let best_name = if symbol.is_empty() {
            origin.name.as_ref().or(origin.operator.as_ref())
        } else {
            Some(&symbol)
        };
        let is_identified = best_name.is_some() || origin.in_collective;

        let mut purpose = Purpose::Computing;
        if let Some(best_name) = best_name {
            let kernel_type = self.type_of(best_name);
            kernel.name = kernel_type.name.clone();
            purpose = kernel_type.purpose;
        }
        if origin.in_collective {
            purpose = Purpose::Communication;
        }
        purpose.mark(kernel);

        if !symbol.is_empty() && symbol != kernel.name {
            kernel.args.push((key::SYMBOL, symbol.into()));
        }
        if let Some(operator) = &origin.operator {
            kernel.args.push((key::OPERATOR, operator.clone().into()));
        }
        is_identified
    }
}

/// Marks the servers of fused operators as fused too, and returns how many there were.
///
/// An operator that both computes and communicates has a server kernel on the AI CPU. The server has no name,
/// and in a graph no launch either. It is recognised by running at the same time as the operator.
pub fn mark_fused_servers(slices: &mut [Slice]) -> u64 {
    let fused: Spans = slices
        .iter()
        .filter(|slice| slice.is_fused())
        .map(|slice| (slice.start, slice.end))
        .collect();
    let mut count = 0;
    for slice in slices {
        let is_server = slice.name == UNIDENTIFIED
            && slice.is_computing()
            && slice
                .text(key::KERNEL_TYPE)
                .is_some_and(|core| &**core == kernels::AI_CPU)
            && fused.within((slice.start, slice.end)).next().is_some();
        if is_server {
            Purpose::Fused.mark(slice);
            count += 1;
        }
    }
    count
}
