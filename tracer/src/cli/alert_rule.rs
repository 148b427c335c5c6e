//! The value of `--alert`, which `tensors` and `report` have.

use tracer_analysis::analysis::tensors::AlertRule;

/// msprobe's names of the rules, such as `AnomalyNan`, are accepted too.
pub fn parse_rule(text: &str) -> Result<AlertRule, &'static str> {
    let (name, threshold) = text.split_once('=').unwrap_or((text, "inf"));
    let name = name.to_lowercase();
    match (name.trim_start_matches("anomaly"), threshold.parse::<f64>()) {
        ("turbulence", Ok(share)) if share.is_finite() && share >= 0.0 => Ok(AlertRule::Turbulence(share)),
        ("nan", Ok(limit)) if limit >= 0.0 => Ok(AlertRule::Limit(limit)),
        _ => Err("expected a rule with its threshold, such as turbulence=0.5 or nan=1e4"),
    }
}
