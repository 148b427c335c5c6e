//! Reads a `monitor_output` folder, whether `tensors` or msprobe's Monitor wrote it.
//!
//! It has a folder of CSV files for each rank and run, such as `Dec03_21-34-40-rank0-1a2b3c4d`. The anomalies that were
//! found while the job ran are in `anomaly_detected/rankN/anomaly.json`.

mod anomalies;
mod contents;
mod folder_time;
mod rank_folder;
mod selection;
mod steps;

pub use self::anomalies::anomalies_json;
pub use self::contents::MonitorOutput;
pub use self::folder_time::{FolderTime, TimeRange};
pub use self::rank_folder::{RankFolder, rank_folders};
pub use self::selection::TensorSelection;
