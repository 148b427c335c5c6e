//! What a host slice is doing, as far as that bears on an idle device.

use crate::model::Category;

/// Where several go on at once, the idle time is the first's.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Activity {
    Collecting,
    Loading,
    Compiling,
    Allocating,
    /// The device has run dry when this returns, and stays idle until the next launch.
    Synchronising,
}

impl Activity {
    pub const ALL: [Self; 5] = [
        Self::Collecting,
        Self::Loading,
        Self::Compiling,
        Self::Allocating,
        Self::Synchronising,
    ];

    pub fn of(category: Category, name: &str) -> Option<Self> {
        const MEMORY_CALLS: [&str; 7] = [
            "aclrtMalloc",
            "aclrtFree",
            "aclMallocMemInner",
            "aclrtMapMem",
            "aclrtUnmapMem",
            "cudaMalloc",
            "cudaFree",
        ];
        let call = name.split_once('@').map_or(name, |(_, call)| call);
        let is_public = call.starts_with("aclrt") || call.starts_with("cuda");
        match category {
            Category::Python if name == "GC" => Some(Self::Collecting),
            Category::Framework if name.starts_with("enumerate(DataLoader)") || name.ends_with("GetNext") => {
                Some(Self::Loading)
            }
            Category::Marker if name == "dataloader" => Some(Self::Loading),
            Category::Api if call == "opCompile" || call.starts_with("aclopCompile") => Some(Self::Compiling),
            Category::Api if MEMORY_CALLS.iter().any(|it| call.starts_with(it)) => Some(Self::Allocating),
            Category::Api if is_public && call.contains("Synchronize") => Some(Self::Synchronising),
            _ => None,
        }
    }
}
