//! The processor architectures, by each tool's name for them.

/// An architecture that npu-trace runs on.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Aarch64,
    #[value(name = "x86_64")]
    X86_64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Aarch64
    } else {
        Self::X86_64
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64",
            Self::X86_64 => "x86_64",
        }
    }

    pub fn debian(self) -> &'static str {
        match self {
            Self::Aarch64 => "arm64",
            Self::X86_64 => "amd64",
        }
    }

    pub fn loader(self) -> &'static str {
        match self {
            Self::Aarch64 => "ld-linux-aarch64.so.1",
            Self::X86_64 => "ld-linux-x86-64.so.2",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// A tool such as `gcc`, by the name that Debian gives it whether it is native or not.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.name())
    }

    pub fn conda(self) -> &'static str {
        match self {
            Self::Aarch64 => "linux-aarch64",
            Self::X86_64 => "linux-64",
        }
    }

    /// The variable that gives Cargo the linker.
    pub fn linker_variable(self) -> String {
        let triple = self.triple().replace('-', "_").to_uppercase();
        format!("CARGO_TARGET_{triple}_LINKER")
    }
}
