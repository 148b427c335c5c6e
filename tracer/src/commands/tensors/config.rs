//! Parses msprobe Monitor's JSON file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use tracer_analysis::analysis::tensors::{AlertRule, row_kind};
use tracer_analysis::formats::monitor_output::TimeRange;

use super::settings::{ATTENTION_ORDERS, Measurements, STATISTICS, TensorSettings, without_wrappers};

/// Every row has these two, so they need not be asked for.
const IMPLIED_OPS: [&str; 2] = ["shape", "dtype"];
/// What a target can choose among its module's tensors.
const SIDES: [&str; 4] = ["input", "output", "input_grad", "output_grad"];

/// The content of msprobe Monitor's file.
#[derive(Clone, Debug, PartialEq)]
pub struct MonitorConfig {
    pub settings: TensorSettings,
    /// msprobe's switch for a running job. Only a change of it has an effect.
    pub dynamic_on: bool,
    pub output_format: OutputFormat,
    /// The keys that we do not honour, each with the reason.
    pub ignored: Vec<String>,
}

/// How the file wants the statistics to be written.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputFormat {
    /// TensorBoard's files are written beside the CSV files.
    pub is_tensorboard: bool,
    /// JSON lines are written beside them, in place of what the job's script would fetch with msprobe's API.
    pub is_api: bool,
    /// Each rank adds to its folder from a run in this range, if it has one.
    pub appends_to: Option<TimeRange>,
    /// The number of decimals.
    pub digits: Option<u8>,
    pub steps_per_file: Option<u64>,
}

/// A JSON object whose keys are removed as they are understood. Those that are left are not honoured.
struct Section {
    /// What goes before a key in messages, such as `alert.`.
    prefix: String,
    entries: Map<String, Value>,
}

/// The file's objects, while they are read.
struct ConfigParser {
    top: Section,
    collectives: Section,
    layers: Section,
    alert: Section,
    ignored: Vec<String>,
}

impl MonitorConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut parser = ConfigParser::new(bytes)?;
        let settings = parser.take_settings()?;
        let output_format = parser.take_output_format()?;
        ensure!(
            settings.interval > 0 && output_format.steps_per_file != Some(0),
            "step_interval and step_count_per_record must be 1 or more"
        );
        Ok(Self {
            settings,
            dynamic_on: parser.top.take_or_default("dynamic_on")?,
            output_format,
            ignored: parser.into_ignored(),
        })
    }
}

impl ConfigParser {
    fn new(bytes: &[u8]) -> Result<Self> {
        // This also removes a byte order mark.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut top = Section {
            prefix: String::new(),
            entries: serde_json::from_str(&text).context("it is no JSON object")?,
        };
        Ok(Self {
            collectives: top.take_section("cc_distribution")?,
            layers: top.take_section("l2_targets")?,
            alert: top.take_section("alert")?,
            top,
            ignored: Vec::new(),
        })
    }

    fn take_settings(&mut self) -> Result<TensorSettings> {
        Ok(TensorSettings {
            measurements: self.take_measurements()?,
            rules: self.take_rules()?,
            interval: self.top.take("step_interval")?.unwrap_or(1),
            step_count: self.top.take("collect_times")?,
            not_before: self.top.take_or_default("start_step")?,
            ranks: self.top.take_or_default("module_ranks")?,
        })
    }

    fn take_measurements(&mut self) -> Result<Measurements> {
        let defaults = Measurements::default();
        let targets: BTreeMap<String, Value> = self.top.take_or_default("targets")?;
        let only_logs_collectives: bool = self.collectives.take_or_default("cc_log_only")?;
        let collectives = self.take_collective_kinds()?;
        let collective_lines: Vec<String> = self.collectives.take_or_default("cc_codeline")?;
        let ops = self.take_ops()?;

        let activations: bool = self.top.take_or_default("xy_distribution")?;
        let forward_only: bool = self.top.take_or_default("forward_only")?;
        let backward_only: bool = self.top.take_or_default("backward_only")?;
        ensure!(
            !(forward_only && backward_only),
            "forward_only and backward_only together leave nothing"
        );

        let has_layer_features: bool = self.top.take_or_default("recording_l2_features")?;
        let attention = self.take_layers("attention_hook")?.filter(|_| has_layer_features);
        let linear = self.take_layers("linear_hook")?.filter(|_| has_layer_features);
        let attention_order: Option<String> = self.top.take("sa_order")?;
        let attention_order = attention_order
            .unwrap_or(defaults.attention_order)
            .replace(' ', "");
        ensure!(
            ATTENTION_ORDERS.contains(&attention_order.as_str()),
            "sa_order must be s,b,h,d or b,s,h,d"
        );

        Ok(Measurements {
            ops: if ops.is_empty() { defaults.ops } else { ops },
            eps: self.top.take("eps")?.unwrap_or(defaults.eps),
            targets: target_names(&targets),
            choices: self.choices_within(&targets)?,
            every_module: self.top.take_or_default("all_xy")?,
            squash: self.top.take_or_default("squash_name")?,
            weights: self.top.take_or_default("param_distribution")?,
            grads: self.top.take_or_default("wg_distribution")?,
            micro_batches: self.top.take_or_default("monitor_mbs_grad")?,
            skip_duplicates: false,
            forward: activations && !backward_only,
            backward: activations && !forward_only,
            moments: self.top.take_or_default("mv_distribution")?,
            updates: self.top.take_or_default("ur_distribution")?,
            direction: self.top.take_or_default("mg_direction")?,
            collective_sites: only_logs_collectives && !collectives.is_empty(),
            collectives: if only_logs_collectives {
                Vec::new()
            } else {
                collectives
            },
            // msprobe takes them for regular expressions, as in `train.py\[23\]`.
            collective_lines: collective_lines
                .iter()
                .map(|line| line.replace('\\', ""))
                .collect(),
            attention: attention.unwrap_or_default(),
            attention_order,
            linear,
            structure: self.top.take_or_default("print_struct")?,
            stacks: self.top.take_or_default("stack_info")?,
            save_inputs: false,
        })
    }

    fn choices_within(
        &mut self,
        targets: &BTreeMap<String, Value>,
    ) -> Result<BTreeMap<String, BTreeMap<String, usize>>> {
        let mut choices: BTreeMap<String, BTreeMap<String, usize>> = BTreeMap::new();
        for (target, sides) in targets {
            for (side, choice) in sides.as_object().into_iter().flatten() {
                if !SIDES.contains(&side.as_str()) {
                    self.ignored
                        .push(format!("targets.{target}.{side}: it is not known"));
                    continue;
                }
                let index = choice.as_str().and_then(chosen_index).with_context(|| {
                    format!("targets.{target}.{side} must be tensor, or an element such as tuple[2]:0")
                })?;
                choices
                    .entry(without_wrappers(target))
                    .or_default()
                    .insert(side.clone(), index);
            }
        }
        Ok(choices)
    }

    fn take_ops(&mut self) -> Result<Vec<String>> {
        let mut known = Vec::new();
        for op in self.top.take_or_default::<Vec<String>>("ops")? {
            if STATISTICS.contains(&op.as_str()) {
                known.push(op);
            } else if !IMPLIED_OPS.contains(&op.as_str()) {
                self.ignored.push(format!("ops.{op}: it is not known"));
            }
        }
        Ok(known)
    }

    fn take_layers(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        let names: Option<Vec<String>> = self.layers.take(key)?;
        Ok(names.map(|names| names.iter().map(|name| without_wrappers(name)).collect()))
    }

    fn take_collective_kinds(&mut self) -> Result<Vec<&'static str>> {
        let is_enabled: bool = self.collectives.take_or_default("enable")?;
        let wants_inputs: bool = self.collectives.take_or_default("cc_pre_hook")?;
        let mut kinds = Vec::new();
        if is_enabled {
            kinds.push(row_kind::COLLECTIVE_OUTPUT);
        }
        if is_enabled && wants_inputs {
            kinds.push(row_kind::COLLECTIVE_INPUT);
        }
        Ok(kinds)
    }

    fn take_rules(&mut self) -> Result<Vec<AlertRule>> {
        let entries: Vec<Value> = self.alert.take_or_default("rules")?;
        // Anomalies are always written, so this switch is only checked.
        self.alert.take::<bool>("dump")?;
        let mut rules = Vec::new();
        for entry in &entries {
            rules.extend(parse_rule(entry)?);
        }
        Ok(rules)
    }

    fn take_output_format(&mut self) -> Result<OutputFormat> {
        let format: Option<String> = self.top.take("format")?;
        let format = format.unwrap_or_default();
        if !["", "csv", "tensorboard", "api"].contains(&format.as_str()) {
            self.ignored.push(format!("format {format}: CSV is written"));
        }
        let times: Vec<String> = self.top.take_or_default("append_output")?;
        let time = |text: &String| {
            text.parse()
                .map_err(|cause| anyhow!("append_output is wrong: {cause}"))
        };
        let appends_to = match &times[..] {
            [] => None,
            [since, until] => Some(TimeRange {
                since: Some(time(since)?),
                until: Some(time(until)?),
            }),
            _ => bail!("append_output must have two times"),
        };
        Ok(OutputFormat {
            is_tensorboard: format == "tensorboard",
            is_api: format == "api",
            appends_to,
            steps_per_file: self.top.take("step_count_per_record")?,
            digits: self.top.take("ndigits")?,
        })
    }

    fn into_ignored(mut self) -> Vec<String> {
        for section in [self.top, self.collectives, self.layers, self.alert] {
            for (key, value) in &section.entries {
                if !is_switched_off(value) {
                    self.ignored
                        .push(format!("{}{key}: it is not known", section.prefix));
                }
            }
        }
        self.ignored
    }
}

impl Section {
    /// A key whose value is `null` counts as absent.
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.entries.remove(key).unwrap_or(Value::Null);
        serde_json::from_value(value).with_context(|| format!("{}{key} is wrong", self.prefix))
    }

    fn take_or_default<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        Ok(self.take(key)?.unwrap_or_default())
    }

    fn take_section(&mut self, key: &str) -> Result<Self> {
        Ok(Self {
            prefix: format!("{}{key}.", self.prefix),
            entries: self.take_or_default(key)?,
        })
    }
}

/// Returns `None` for AnomalyNan without a threshold, because NaN is always looked for.
fn parse_rule(entry: &Value) -> Result<Option<AlertRule>> {
    let threshold = &entry["args"]["threshold"];
    let number = threshold
        .as_f64()
        .filter(|number| *number >= 0.0)
        .context("a rule's args.threshold must be a number, 0 or more");
    match entry["rule_name"].as_str() {
        Some("AnomalyNan") if threshold.is_null() => Ok(None),
        Some("AnomalyNan") => Ok(Some(AlertRule::Limit(number?))),
        Some("AnomalyTurbulence") => Ok(Some(AlertRule::Turbulence(number?))),
        _ => bail!("a rule's rule_name must be AnomalyNan or AnomalyTurbulence"),
    }
}

/// A key that is false or empty asks for nothing, so nothing is lost by ignoring it.
fn is_switched_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(_) => false,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

/// There are none if the whole model is among them.
fn target_names(targets: &BTreeMap<String, Value>) -> Vec<String> {
    let names: Vec<String> = targets.keys().map(|name| without_wrappers(name)).collect();
    let has_whole_model = names.iter().any(String::is_empty);
    if has_whole_model { Vec::new() } else { names }
}

/// Parses `tensor`, or `tuple[2]:1`, which is the second of two elements.
fn chosen_index(choice: &str) -> Option<usize> {
    let choice = choice.replace(' ', "").to_lowercase();
    if choice == "tensor" {
        return Some(0);
    }
    let (_, numbers) = choice.split_once('[')?;
    let (length, index) = numbers.split_once("]:")?;
    index
        .parse()
        .ok()
        .filter(|index| length.parse().is_ok_and(|length: usize| *index < length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_that_are_not_honoured_are_named() {
        let text = r#"{
            "targets": {"0:module.a": {"input": "tuple[2]:1", "bias": "tensor"}}, "ops": ["max", "id"], "wg_distribution": true,
            "format": "xml", "cc_distribution": {"enable": true, "cc_codeline": ["a.py\\[3\\]"]}, "append_output": [], "colour": 1,
            "alert": {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}], "dump": true}
        }"#;
        let with_byte_order_mark = format!("\u{feff}{text}");

        let config = MonitorConfig::parse(with_byte_order_mark.as_bytes()).unwrap();

        assert_eq!(config.settings.measurements.targets, ["0:a"]);
        assert_eq!(config.settings.measurements.choices["0:a"]["input"], 1);
        assert_eq!(config.settings.measurements.collective_lines, ["a.py[3]"]);
        assert_eq!(config.settings.rules, [AlertRule::Turbulence(0.5)]);
        let keys: Vec<&str> = config
            .ignored
            .iter()
            .map(|line| line.split(':').next().unwrap())
            .collect();
        assert_eq!(keys, ["ops.id", "targets.0", "format xml", "colour"]);
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_key() {
        for (text, expected) in [
            (r#"{"ops": "norm"}"#, "ops"),
            (r#"{"step_interval": 0}"#, "step_interval"),
            (
                r#"{"targets": {"a": {"input": "tuple[2]:2"}}}"#,
                "targets.a.input",
            ),
            (r#"{"append_output": ["Dec03_21-34-40"]}"#, "append_output"),
            ("[]", "JSON object"),
        ] {
            let error = MonitorConfig::parse(text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(expected), "{text}");
        }
    }
}
