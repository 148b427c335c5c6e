//! Reads another program's SQLite database, and changes nothing in or beside it.
//!
//! The vendor's versions differ in their tables and columns. So an absent table has no rows, and an absent column is null.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};
use tempfile::NamedTempFile;

use super::content::{Content, bad_copy};

/// A database that is open for reading.
pub struct Database {
    connection: Connection,
    /// The file that `connection` reads, if the named one is gzipped.
    _unpacked: Option<NamedTempFile>,
}

/// One row of a table. Its cells are in the order in which their columns were asked for.
pub struct DatabaseRow<'a>(&'a rusqlite::Row<'a>);

impl Database {
    /// Opens a database, gzipped or not. No file is left beside it, unless it has a write-ahead log that must be read too.
    pub fn open(path: &Path) -> Result<Self> {
        let content = Content::open(path)?;
        let mut unpacked = None;
        if content.is_gzipped {
            content.copy_to(unpacked.insert(NamedTempFile::new()?))?;
        }
        let uri = read_only_uri(unpacked.as_ref().map_or(path, NamedTempFile::path))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(uri, flags)?;
        // A view could make a plain query run for ever.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        Ok(Self {
            connection,
            _unpacked: unpacked,
        })
    }

    pub(crate) fn has_table(&self, name: &str) -> bool {
        self.connection.table_exists(None, name) == Ok(true)
    }

    /// Calls `visit` with each row of a table. `columns` are separated by spaces.
    pub fn visit(&self, table: &str, columns: &str, mut visit: impl FnMut(DatabaseRow)) -> Result<()> {
        self.try_visit(table, columns, |row| {
            visit(row);
            Ok(())
        })
    }

    /// Like [`Self::visit`], but stops at the first row for which `visit` fails.
    pub(crate) fn try_visit(
        &self,
        table: &str,
        columns: &str,
        mut visit: impl FnMut(DatabaseRow) -> Result<()>,
    ) -> Result<()> {
        let damaged = |error: rusqlite::Error| bad_copy(format!("it is cut off or damaged: {error}"));
        let present = self.column_names(table).map_err(damaged)?;
        if present.is_empty() {
            return Ok(());
        }
        let is_present = |column: &str| present.iter().any(|name| name.eq_ignore_ascii_case(column));
        let selected: Vec<String> = columns
            .split(' ')
            .map(|column| {
                if is_present(column) {
                    format!("[{column}]")
                } else {
                    "NULL".into()
                }
            })
            .collect();
        let query = format!("SELECT {} FROM {table}", selected.join(","));
        let mut statement = self.connection.prepare(&query).map_err(damaged)?;
        let mut rows = statement.query([]).map_err(damaged)?;
        while let Some(row) = rows.next().map_err(damaged)? {
            visit(DatabaseRow(row)).with_context(|| format!("in its table {table}"))?;
        }
        Ok(())
    }

    /// The entries of the vendor's table `META_DATA` whose values are JSON.
    pub(crate) fn metadata(&self) -> Result<serde_json::Map<String, serde_json::Value>> {
        let mut metadata = serde_json::Map::new();
        self.visit("META_DATA", "name value", |row| {
            if let Some((name, text)) = row.text(0).zip(row.text(1))
                && let Ok(value) = serde_json::from_str(&text)
            {
                metadata.insert(name, value);
            }
        })?;
        Ok(metadata)
    }

    fn column_names(&self, table: &str) -> rusqlite::Result<Vec<String>> {
        let mut statement = self.connection.prepare("SELECT name FROM pragma_table_info(?)")?;
        statement.query_map([table], |row| row.get(0))?.collect()
    }
}

impl DatabaseRow<'_> {
    /// A cell as a whole number. Some times are stored as text, which is parsed.
    pub(crate) fn integer<T: TryFrom<i64>>(&self, index: usize) -> Option<T> {
        let number = match self.0.get_ref(index).ok()? {
            ValueRef::Integer(number) => number,
            ValueRef::Real(number) => number as i64,
            other => other.as_str().ok()?.trim().parse().ok()?,
        };
        number.try_into().ok()
    }

    /// A cell as a number with a fraction.
    pub(crate) fn real(&self, index: usize) -> Option<f64> {
        self.0
            .get(index)
            .ok()
            .or_else(|| self.text(index)?.trim().parse().ok())
    }

    /// A cell as text. A whole number is given as its digits.
    pub fn text(&self, index: usize) -> Option<String> {
        match self.0.get_ref(index).ok()? {
            ValueRef::Integer(number) => Some(number.to_string()),
            other => Some(String::from_utf8_lossy(other.as_bytes().ok()?).into_owned()),
        }
    }
}

/// `immutable` keeps SQLite from making files beside the database, but also from reading a write-ahead log.
fn read_only_uri(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let mut uri = String::from("file:");
    for byte in path.as_os_str().as_encoded_bytes() {
        match byte {
            b'/' => uri.push('/'),
            _ => write!(uri, "%{byte:02x}")?,
        }
    }
    let mut log_path = path.into_os_string();
    log_path.push("-wal");
    let has_log = Path::new(&log_path).metadata().is_ok_and(|log| log.len() > 0);
    uri.push_str(if has_log { "?mode=ro" } else { "?immutable=1" });
    Ok(uri)
}
