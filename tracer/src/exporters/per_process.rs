//! msMonitor's `--log-file`: a directory with a file for each process.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use tracer_analysis::model::metrics::{Interval, MonitorMessage, RankLabel};

use super::{Directory, Exporter, Jsonl, Rotation, Sqlite};

pub struct PerProcess {
    directory: Directory,
    /// `None` for databases.
    rotation: Option<Rotation>,
    files: BTreeMap<RankLabel, Box<dyn Exporter>>,
}

impl PerProcess {
    pub fn open(path: &Path, rotation: Option<Rotation>) -> Result<Self> {
        Ok(Self {
            directory: Directory::open(path)?,
            rotation,
            files: BTreeMap::new(),
        })
    }

    fn file(&mut self, who: &RankLabel) -> Result<&mut Box<dyn Exporter>> {
        let file = match self.files.remove(who) {
            Some(file) => file,
            None => {
                let time = jiff::Zoned::now().strftime("%Y%m%d%H%M%S%3f");
                let path = self
                    .directory
                    .path
                    .join(format!("msmonitor_{}_{time}_{}", who.pid, who.rank));
                let mut file: Box<dyn Exporter> = match self.rotation {
                    Some(rotation) => Box::new(Jsonl::open(&path.with_extension("jsonl"), rotation)?),
                    None => Box::new(Sqlite::open(&path.with_extension("db"))?),
                };
                file.take(&MonitorMessage::Joined(who.clone()))?;
                file
            }
        };
        Ok(self.files.entry(who.clone()).or_insert(file))
    }
}

impl Exporter for PerProcess {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Records(who, _) => self.file(who)?.take(message),
            MonitorMessage::Interval(Interval {
                host,
                start_ns,
                end_ns,
                ranks,
            }) => ranks.iter().try_for_each(|it| {
                let own = Interval {
                    host: host.clone(),
                    start_ns: *start_ns,
                    end_ns: *end_ns,
                    ranks: vec![it.clone()],
                };
                self.file(&it.label)?.take(&MonitorMessage::Interval(own))
            }),
            MonitorMessage::Left(who) => self.files.remove(who).map_or(Ok(()), |mut file| file.flush()),
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.files
            .values_mut()
            .map(|file| file.flush())
            .fold(Ok(()), Result::and)
    }

    fn wants_records(&self) -> bool {
        true
    }
}
