//! The limits on a job's host memory. The kernel frees the page cache when it must, so that never counts as used.

use std::path::Path;

use crate::sources::system::Usage;
use crate::sources::system::kernel_files::{field, read_text};

/// The lists of pages that cannot be dropped. They include shared memory, and files in `/dev/shm`.
const HELD_PAGES: [&str; 3] = ["active_anon", "inactive_anon", "unevictable"];

/// The memory of the whole host.
pub fn host_usage() -> Option<Usage> {
    let text = read_text("/proc/meminfo");
    let bytes = |name| Some(field(&text, name)? as u64 * 1024);
    let total = bytes("MemTotal")?;
    Some(Usage {
        used: total.saturating_sub(bytes("MemAvailable")?),
        total,
    })
}

/// The memory of a control group and of the groups below it, if it has a limit below the host's size.
pub fn control_group_usage(folder: &Path, host_bytes: u64) -> Option<Usage> {
    // In version 1, the figures that include the groups below have a prefix.
    let versions = [("memory.max", ""), ("memory.limit_in_bytes", "total_")];
    let (total, prefix) = versions.into_iter().find_map(|(file, prefix)| {
        let limit: u64 = read_text(folder.join(file)).trim().parse().ok()?;
        (limit < host_bytes).then_some((limit, prefix))
    })?;
    let stat = read_text(folder.join("memory.stat"));
    let lists = HELD_PAGES
        .iter()
        .map(|list| field(&stat, &format!("{prefix}{list}")));
    Some(Usage {
        used: lists.sum::<Option<f64>>()? as u64,
        total,
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const HOST_BYTES: u64 = 1 << 40;

    fn usage_with(limit_file: &str, limit: &str, stat: &str) -> Option<Usage> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(limit_file), limit).unwrap();
        fs::write(folder.path().join("memory.stat"), stat).unwrap();
        control_group_usage(folder.path(), HOST_BYTES)
    }

    #[test]
    fn both_versions_count_shared_memory_and_leave_out_the_page_cache() {
        let second = "anon 100\nfile 5020\nshmem 20\nanon_thp 50\ninactive_anon 90\nactive_anon 30\n\
                      inactive_file 4000\nactive_file 1000\nunevictable 3\nslab_reclaimable 700\n";
        let first = "cache 10\nrss 1\ninactive_anon 1\nactive_anon 0\nunevictable 0\ntotal_cache 5020\n\
                     total_inactive_anon 90\ntotal_active_anon 30\ntotal_inactive_file 4000\ntotal_unevictable 3\n";
        let expected = Some(Usage {
            used: 123,
            total: 8192,
        });

        assert_eq!(usage_with("memory.max", "8192\n", second), expected);
        assert_eq!(usage_with("memory.limit_in_bytes", "8192\n", first), expected);
        assert_eq!(usage_with("memory.max", "max\n", second), None);
        assert_eq!(
            usage_with("memory.limit_in_bytes", "9223372036854771712\n", first),
            None
        );
    }
}
