//! The health of a job's tensors: which statistics are anomalies, and in what order they were computed.

mod alerts;
mod anomaly;
mod detector;
mod health;
mod norms;
mod recorded;
pub mod row_kind;
mod stored_order;

pub use self::alerts::Alerts;
pub use self::anomaly::{Anomaly, AnomalyRule, StepPhase, short_number};
pub use self::detector::{AlertRule, RowOrigin};
pub use self::health::{StoredStep, TensorHealth};
pub use self::norms::NormGrid;
pub use self::recorded::RecordedAnomaly;
