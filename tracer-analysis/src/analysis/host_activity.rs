//! The activities of the host that can leave the device idle.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::{Category, Slice, Time};

/// The prefixes of the calls that get memory from the driver or return it.
const MEMORY_CALLS: [&str; 7] = [
    "aclrtMalloc",
    "aclrtFree",
    "aclMallocMemInner",
    "aclrtMapMem",
    "aclrtUnmapMem",
    "cudaMalloc",
    "cudaFree",
];
/// The prefixes of the calls with which a program sets its device up, loads code, or tears down.
const SET_UP_CALLS: [&str; 23] = [
    "aclInit",
    "aclFinalize",
    "aclrtSetDevice",
    "aclrtResetDevice",
    "aclrtCreateContext",
    "aclrtDestroyContext",
    "aclrtCreateStream",
    "aclrtDestroyStream",
    "aclrtBinaryLoad",
    "aclrtBinaryUnLoad",
    "aclmdlLoad",
    "aclmdlUnload",
    "ModelLoad",
    "HcclCommInit",
    "HcclCommDestroy",
    "cudaDeviceReset",
    "cudaStreamCreate",
    "cudaGraphInstantiate",
    "cuInit",
    "cuModuleLoad",
    "cuLibraryLoad",
    // These two are not calls. CUDA's profiler reports them as overhead.
    "Runtime Triggered Module Loading",
    "Lazy Function Loading",
];
/// The prefixes of the calls that launch a whole graph.
const GRAPH_LAUNCHES: [&str; 7] = [
    "aclmdlRIExecute",
    "aclmdlExecute",
    "rtModelExecute",
    "ModelExecute",
    "cudaGraphLaunch",
    "cuGraphLaunch",
    "hipGraphLaunch",
];
/// A live capture draws each enqueue as a framework slice of this length.
const ENQUEUE_DURATION: Time = 1;

/// An activity of the host that can explain why the device is idle.
///
/// If several go on at once, the idle time is attributed to the one that is listed first.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum HostActivity {
    GarbageCollection,
    DataLoading,
    Compilation,
    Allocation,
    /// The host waits for the device. The device then has no work, and stays idle until the next launch.
    Synchronisation,
}

impl HostActivity {
    pub const ALL: [Self; 5] = [
        Self::GarbageCollection,
        Self::DataLoading,
        Self::Compilation,
        Self::Allocation,
        Self::Synchronisation,
    ];

    /// The activity of a slice with this category and name.
    pub fn of(category: Category, name: &str) -> Option<Self> {
        match category {
            Category::Python if name == "GC" => Some(Self::GarbageCollection),
            Category::Framework if name.starts_with("enumerate(DataLoader)") || name.ends_with("GetNext") => {
                Some(Self::DataLoading)
            }
            Category::Marker if name == "dataloader" => Some(Self::DataLoading),
            Category::Api => Self::of_call(without_level(name)),
            _ => None,
        }
    }

    fn of_call(call: &str) -> Option<Self> {
        let is_public = call.starts_with("aclrt") || call.starts_with("cuda");
        if call == "opCompile" || call.starts_with("aclopCompile") {
            Some(Self::Compilation)
        } else if MEMORY_CALLS.iter().any(|prefix| call.starts_with(prefix)) {
            Some(Self::Allocation)
        } else if is_public && call.contains("Synchronize") {
            Some(Self::Synchronisation)
        } else {
            None
        }
    }
}

/// Whether the host waits for the device in a slice.
pub(super) fn is_synchronisation(slice: &Slice) -> bool {
    HostActivity::of(slice.category, &slice.name) == Some(HostActivity::Synchronisation)
}

/// Whether the host sets its device up, loads code or tears down in a slice.
pub(super) fn is_set_up(slice: &Slice) -> bool {
    matches!(
        slice.category,
        Category::Api | Category::Framework | Category::Derived
    ) && starts_with_any(&slice.name, &SET_UP_CALLS)
}

/// Whether a call launches a whole graph.
pub(super) fn is_graph_launch(call: &str) -> bool {
    starts_with_any(call, &GRAPH_LAUNCHES)
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    let call = without_level(name);
    prefixes.iter().any(|prefix| call.starts_with(prefix))
}

/// Whether a slice is a range or an operator of the framework, and not just an enqueue.
pub(super) fn is_framework_range(slice: &Slice) -> bool {
    slice.category == Category::Framework && slice.duration() > ENQUEUE_DURATION
}

/// The name of a call without its level. Some of the vendor's files write `AscendCL@aclrtFree`.
pub(super) fn without_level(name: &str) -> &str {
    name.split_once('@').map_or(name, |(_, call)| call)
}
