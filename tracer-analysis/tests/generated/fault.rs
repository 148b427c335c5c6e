//! The kinds of fault, each with the finding that must come first.

/// The kinds of fault.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    OneDevice,
    SeveralDevices,
    MostDevices,
    DevicesOfHost,
    LaunchesOfHost,
    DataLoader,
    StallingHost,
    ExtraLayers,
    HeavyLoss,
    UnevenSequences,
    RoamingCollections,
    OverloadedExpert,
    OneCollective,
    OneCommunicator,
    PipelineLink,
}

impl Fault {
    /// The kind of the first finding.
    pub fn finding(self) -> &'static str {
        match self {
            Self::ExtraLayers | Self::HeavyLoss => "uneven_stages",
            Self::UnevenSequences | Self::RoamingCollections => "moving_straggler",
            Self::OneCollective => "slow_collective",
            Self::OneCommunicator | Self::PipelineLink => "slow_link",
            _ => "slow_rank",
        }
    }

    pub fn verdict(self) -> &'static str {
        match self.finding() {
            "uneven_stages" | "moving_straggler" => "imbalance",
            "slow_collective" | "slow_link" => "slow_communication",
            _ => "slow_rank",
        }
    }

    /// The cause of the first finding, if it must have one. Without the host's side, all its pauses look alike.
    pub fn cause(self, has_host: bool) -> Option<&'static str> {
        match self {
            Self::OneDevice | Self::SeveralDevices | Self::MostDevices | Self::DevicesOfHost => {
                Some("device")
            }
            Self::DataLoader if has_host => Some("data_loading"),
            Self::RoamingCollections if has_host => Some("garbage_collection"),
            Self::DataLoader | Self::RoamingCollections | Self::LaunchesOfHost | Self::StallingHost => {
                Some("host")
            }
            Self::ExtraLayers | Self::HeavyLoss | Self::UnevenSequences | Self::OverloadedExpert => {
                Some("uneven_work")
            }
            Self::OneCollective | Self::OneCommunicator | Self::PipelineLink => None,
        }
    }
}
