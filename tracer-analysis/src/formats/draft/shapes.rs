//! The shapes of an operator's inputs, as other profilers write them.

use serde_json::Value;

/// The argument in which torch's profilers put them.
pub const INPUT_DIMS: &str = "Input Dims";

/// Turns `[[8, 16], [], [16], []]` of torch.profiler, or the vendor's list with line breaks, into `8,16;;16`.
///
/// Returns `None` if no input has a shape.
pub fn shapes_of_dims(dims: &str) -> Option<String> {
    let mut shapes = if dims.starts_with('[') {
        let inputs: Vec<Vec<Value>> = serde_json::from_str(dims).ok()?;
        let shape_of = |sizes: &Vec<Value>| {
            let sizes: Vec<String> = sizes
                .iter()
                .filter(|size| size.is_number())
                .map(Value::to_string)
                .collect();
            sizes.join(",")
        };
        inputs.iter().map(shape_of).collect::<Vec<_>>().join(";")
    } else {
        dims.chars()
            .filter(|character| !matches!(character, '\r' | '\n' | ' ' | '"'))
            .collect()
    };
    shapes.truncate(shapes.trim_end_matches(';').len());
    (!shapes.is_empty()).then_some(shapes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_profilers_lists_give_the_same_shapes() {
        assert_eq!(shapes_of_dims("[[8, 16], [], [16], []]").unwrap(), "8,16;;16");
        assert_eq!(shapes_of_dims("8,16;\r\n;\r\n16;\r\n").unwrap(), "8,16;;16");
        assert_eq!(shapes_of_dims("[[[2], [2]], []]"), None);
    }
}
