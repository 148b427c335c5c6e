//! Tells logs from the other files in a folder, by their names and their first bytes.

/// Files that lie beside logs, and whose text could be taken for errors. One that the user names is read anyway.
#[rustfmt::skip]
const OTHER_EXTENSIONS: [&str; 24] = [
    "py", "pyc", "sh", "md", "rst", "json", "jsonl", "yaml", "yml", "toml", "csv", "html", "ipynb", "c",
    "cc", "cpp", "h", "safetensors", "pt", "pth", "bin", "ckpt", "distcp", "pftrace",
];
/// Archives that are not unpacked: their first bytes, and their name.
pub const OTHER_ARCHIVES: [(&[u8], &str); 6] = [
    (b"\xfd7zXZ", "xz"),
    (b"BZh9", "bzip2"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"7z\xbc\xaf", "7z"),
    (b"Rar!", "rar"),
    (b"PK\x03\x04", "zip"),
];

/// The monitor's dumps quote the lines of logs, and are no logs themselves.
pub fn is_log_name(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path);
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    !OTHER_EXTENSIONS.contains(&extension) && !name.starts_with("npu-trace-dump-") && !name.starts_with("._")
}

/// Zeros do not count, because a log can have them in front, and UTF-16 is full of them.
pub fn is_text(head: &[u8]) -> bool {
    let is_control = |byte: &&u8| matches!(byte, 1..=6 | 14..=26 | 28..=31);
    let has_byte_order_mark = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    !head.starts_with(b"\x7fELF")
        && (has_byte_order_mark || head.iter().filter(is_control).count() * 6 <= head.len())
}
