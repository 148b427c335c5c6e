//! A database that is built with no name and then copied. SQLite would reopen a file by its path, which others may change.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, MAIN_DB, Params};

/// A database that is being written, in one transaction.
pub struct UnnamedDatabase(Connection);

impl UnnamedDatabase {
    pub fn new(schema: &str) -> Result<Self> {
        let database = Self(Connection::open("")?);
        database
            .0
            .execute_batch("PRAGMA journal_mode = OFF; PRAGMA cache_size = -256; BEGIN")?;
        database.create_tables(schema)?;
        Ok(database)
    }

    pub fn create_tables(&self, schema: &str) -> Result<()> {
        Ok(self.0.execute_batch(schema)?)
    }

    /// `statement` is what follows `INSERT INTO`.
    pub fn insert(&self, statement: &str, values: impl Params) -> Result<()> {
        self.0
            .prepare_cached(&format!("INSERT INTO {statement}"))?
            .execute(values)?;
        Ok(())
    }

    pub fn save(mut self, path: &Path) -> Result<()> {
        self.0.execute_batch("COMMIT")?;
        Ok(fs::write(path, &*self.0.serialize(MAIN_DB)?)?)
    }
}
