//! Writes msMonitor's database. [`schema`] has the tables, and [`rows`] fills them.
//!
//! Each flush commits one transaction, which also holds the names that its rows use. So the file of a monitor that was
//! killed is complete up to the last flush, and other programs can read the file while it is written.

mod rows;
mod schema;

use std::fs::{self, Metadata};
use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags};
use tracer_analysis::formats::authorship::CONVERTED_DATABASE_ID;
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Diagnose, Diagnostic};

use self::rows::RowWriter;
use super::directory::Directory;
use super::exporter::{Exporter, item_count};

/// The exporter to an SQLite database.
pub struct Sqlite {
    directory: Directory,
    rows: RowWriter,
    /// The items in the open transaction.
    uncommitted_items: u64,
}

impl Sqlite {
    /// Appends to the file if an earlier run wrote it, and refuses any other file with contents.
    pub fn open(path: &Path) -> Result<Self> {
        let (directory, name) = Directory::of_file(path)?;
        let real_path = fs::canonicalize(directory.pinned(""))?.join(&name);
        let metadata = directory
            .append_to_own(&name, "database", |_| schema::is_own(&real_path))?
            .metadata()?;
        let rows = connect(&real_path, &metadata)
            .and_then(RowWriter::new)
            .diagnose(|| {
                Diagnostic::new(format!("cannot write {}", path.display()))
                    .with_advice("Choose another name.")
            })?;
        Ok(Self {
            directory,
            rows,
            uncommitted_items: 0,
        })
    }

    /// Says that the database holds only what `convert` has put there, so that the next conversion may replace it.
    pub fn mark_as_converted(&self) -> Result<()> {
        Ok(self
            .rows
            .connection
            .pragma_update(None, "application_id", CONVERTED_DATABASE_ID)?)
    }

    fn is_in_transaction(&self) -> bool {
        !self.rows.connection.is_autocommit()
    }

    fn roll_back(&mut self) {
        // After some errors, SQLite has already rolled back.
        let _ = self.rows.connection.execute_batch("ROLLBACK");
        self.rows.forget_string_ids();
        self.uncommitted_items = 0;
    }
}

impl Exporter for Sqlite {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        self.directory.check_free_space()?;
        if !self.is_in_transaction() {
            self.rows.connection.execute_batch("BEGIN IMMEDIATE")?;
        }
        if let Err(error) = self.rows.insert_message(message) {
            self.roll_back();
            return Err(error);
        }
        self.uncommitted_items += item_count(message);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.is_in_transaction()
            && let Err(error) = self.rows.connection.execute_batch("COMMIT")
        {
            self.roll_back();
            return Err(error.into());
        }
        self.uncommitted_items = 0;
        Ok(())
    }

    fn buffered_items(&self) -> u64 {
        self.uncommitted_items
    }

    fn wants_records(&self) -> bool {
        true
    }
}

impl Drop for Sqlite {
    /// Leaves a single file with no journal, which also opens on a read-only disk.
    fn drop(&mut self) {
        let _ = self.rows.connection.execute_batch("PRAGMA journal_mode = DELETE");
    }
}

/// Opens an existing file, and creates the tables if it is empty.
fn connect(path: &Path, metadata: &Metadata) -> Result<Connection> {
    ensure!(metadata.is_file(), "it is not a regular file");
    let flags =
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NOFOLLOW | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    if metadata.len() == 0 {
        schema::create(&connection)?;
    }
    schema::check_version(&connection)?;
    // What is added now could not be converted again.
    connection.pragma_update(None, "application_id", 0)?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
    Ok(connection)
}
