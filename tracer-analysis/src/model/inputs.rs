//! An operator's inputs, and the number of floating-point operations that they imply.

/// The names of torch's `ScalarType`, by number.
const TYPES: [&str; 25] = [
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "fp16",
    "fp32",
    "fp64",
    "complex32",
    "complex64",
    "complex128",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "bf16",
    "",
    "",
    "",
    "",
    "",
    "",
    "",
    "fp8e5m2",
    "fp8e4m3",
];

/// The namespaces of the operators whose FLOPs are counted.
const NAMESPACES: [&str; 3] = ["aten", "npu", "mindspeed"];
/// Attention has two matrix products in its forward pass, and five in its backward pass.
const ATTENTION_FORWARD_FLOPS: f64 = 4.0;
const ATTENTION_BACKWARD_FLOPS: f64 = 10.0;

/// One input of an operator.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A tensor.
    Tensor {
        /// The number of its `ScalarType` in torch.
        data_type: u64,
        /// Its size along each axis.
        sizes: Vec<i64>,
    },
    /// An integer or a boolean, a short list of them, or the characters of a string.
    Numbers(Vec<i64>),
    /// Any other value.
    Other,
}

/// A tensor input that is present.
struct Tensor<'a> {
    type_name: &'static str,
    sizes: &'a [i64],
}

/// The inputs of one call, by their position in the operator's signature.
#[derive(Clone, Copy)]
struct Arguments<'a>(&'a [Input]);

impl Input {
    fn tensor(&self) -> Option<Tensor<'_>> {
        let Self::Tensor { data_type, sizes } = self else {
            return None;
        };
        let type_name = match TYPES.get(*data_type as usize) {
            Some(name) if !name.is_empty() => name,
            // An optional tensor that was not given has no type.
            _ if sizes[..] == [0] => return None,
            _ => "other",
        };
        Some(Tensor { type_name, sizes })
    }
}

impl<'a> Arguments<'a> {
    fn sizes(self, position: usize) -> Option<&'a [i64]> {
        Some(self.0.get(position)?.tensor()?.sizes)
    }

    fn numbers(self, position: usize) -> Option<&'a [i64]> {
        match self.0.get(position)? {
            Input::Numbers(numbers) => Some(numbers),
            _ => None,
        }
    }

    /// An option of a convolution along one axis. A list of one value applies to all axes.
    fn along_axis(self, position: usize, axis: usize) -> Option<f64> {
        let values = self.numbers(position)?;
        values.get(axis).or(values.first()).map(|&value| value as f64)
    }

    /// How many of the gradients of the input and of the weight a backward operator's mask asks for.
    fn gradient_count(self, mask_position: usize) -> Option<f64> {
        Some(self.numbers(mask_position)?.iter().take(2).sum::<i64>() as f64)
    }
}

/// The inputs as the vendor writes them, as `[shapes, types]`. In `8,16;;16`, the second input is not a tensor.
pub fn describe(inputs: &[Input]) -> Option<[String; 2]> {
    let last_tensor = inputs.iter().rposition(|input| input.tensor().is_some())?;
    let mut shapes = Vec::new();
    let mut types = Vec::new();
    for input in &inputs[..=last_tensor] {
        let tensor = input.tensor().unwrap_or(Tensor {
            type_name: "",
            sizes: &[],
        });
        let sizes: Vec<String> = tensor.sizes.iter().map(i64::to_string).collect();
        shapes.push(sizes.join(","));
        types.push(tensor.type_name);
    }
    Some([shapes.join(";"), types.join(";")])
}

/// The FLOPs of a matrix product, a convolution or an attention operator.
///
/// A multiplication and an addition count as two. Nothing is subtracted for an attention mask.
pub fn flops(operator: &str, inputs: &[Input]) -> Option<f64> {
    let (namespace, name) = operator.split_once("::")?;
    if !NAMESPACES.contains(&namespace) {
        return None;
    }
    let arguments = Arguments(inputs);
    let flops = match name {
        "mm" | "bmm" | "matmul" => matmul(arguments.sizes(0)?, arguments.sizes(1)?)?,
        "addmm" | "baddbmm" | "addbmm" => matmul(arguments.sizes(1)?, arguments.sizes(2)?)?,
        "matmul_backward" => {
            matmul(arguments.sizes(1)?, arguments.sizes(2)?)? * arguments.gradient_count(3)?
        }
        "linear" | "npu_linear" => {
            let output_features = *arguments.sizes(1)?.first()?;
            2.0 * element_count(arguments.sizes(0)?) * output_features as f64
        }
        "convolution" => convolution(arguments)?,
        "convolution_backward" => convolution_backward(arguments)?,
        "npu_fusion_attention" => ATTENTION_FORWARD_FLOPS * fusion_attention_size(arguments, 4)?,
        "npu_fusion_attention_grad" => ATTENTION_BACKWARD_FLOPS * fusion_attention_size(arguments, 5)?,
        _ if name.contains("scaled_dot_product") && name.contains("attention") => {
            if name.ends_with("_backward") {
                ATTENTION_BACKWARD_FLOPS * dot_product_attention_size(arguments, 1)?
            } else {
                ATTENTION_FORWARD_FLOPS * dot_product_attention_size(arguments, 0)?
            }
        }
        _ => return None,
    };
    (flops.is_finite() && flops > 0.0).then_some(flops)
}

fn element_count(sizes: &[i64]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

/// The FLOPs of a matrix product, with the broadcasting of `torch.matmul`.
fn matmul(left: &[i64], right: &[i64]) -> Option<f64> {
    let from_end = |sizes: &[i64], nth: usize| sizes.iter().rev().nth(nth).map_or(1.0, |&size| size as f64);
    let batches: f64 = (2..left.len().max(right.len()))
        .map(|nth| from_end(left, nth).max(from_end(right, nth)))
        .product();
    let rows = from_end(left, 1);
    let depth = *left.last()? as f64;
    let columns = if right.len() > 1 { from_end(right, 0) } else { 1.0 };
    Some(2.0 * batches * rows * depth * columns)
}

/// The FLOPs of `convolution(input, weight, bias, stride, padding, dilation, transposed, ...)`.
fn convolution(arguments: Arguments) -> Option<f64> {
    let input = arguments.sizes(0)?;
    let weight = arguments.sizes(1)?;
    let is_transposed = arguments.numbers(6)? != [0];
    // The first two axes are the batch and the channels.
    let spatial_sizes = input.get(2..)?;
    let mut positions = 1.0;
    if is_transposed {
        positions = element_count(spatial_sizes);
    } else {
        for (axis, (&size, &filter_size)) in spatial_sizes.iter().zip(weight.get(2..)?).enumerate() {
            let stride = arguments.along_axis(3, axis)?;
            let padding = arguments.along_axis(4, axis)?;
            let dilation = arguments.along_axis(5, axis)?;
            let dilated_size = dilation * (filter_size as f64 - 1.0) + 1.0;
            positions *= ((size as f64 + 2.0 * padding - dilated_size) / stride).floor() + 1.0;
        }
    }
    let batch_size = *input.first()? as f64;
    Some(2.0 * batch_size * positions * element_count(weight))
}

/// The FLOPs of `convolution_backward(grad_output, input, weight, ...)`.
fn convolution_backward(arguments: Arguments) -> Option<f64> {
    let is_transposed = arguments.numbers(7)? != [0];
    // The filter is applied once at each position of the output, or of the input if it is transposed.
    let sizes = arguments.sizes(if is_transposed { 1 } else { 0 })?;
    let channels = *sizes.get(1)? as f64;
    let weight = arguments.sizes(2)?;
    Some(2.0 * element_count(sizes) / channels * element_count(weight) * arguments.gradient_count(10)?)
}

/// The elements of the query times the number of keys. A layout such as `SBH` says which axis is the sequence.
fn fusion_attention_size(arguments: Arguments, layout_position: usize) -> Option<f64> {
    let layout = arguments.numbers(layout_position)?;
    let sequence_axis = layout.iter().position(|&letter| letter == i64::from(b'S'))?;
    let key_count = *arguments.sizes(1)?.get(sequence_axis)?;
    Some(element_count(arguments.sizes(0)?) * key_count as f64)
}

/// The elements of the query times the number of keys. The key is the input after the query.
fn dot_product_attention_size(arguments: Arguments, query_position: usize) -> Option<f64> {
    let key_count = *arguments.sizes(query_position + 1)?.iter().rev().nth(1)?;
    Some(element_count(arguments.sizes(query_position)?) * key_count as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses inputs that are separated by spaces: `8x16` is a tensor, `=1,1` is numbers, and `-` is anything else.
    fn inputs(text: &str) -> Vec<Input> {
        let numbers = |text: &str, separator| {
            text.split(separator)
                .map(|number| number.parse().unwrap())
                .collect()
        };
        let input = |word: &str| match word.strip_prefix('=') {
            Some(list) => Input::Numbers(numbers(list, ',')),
            None if word == "-" => Input::Other,
            None => Input::Tensor {
                data_type: 6,
                sizes: numbers(word, 'x'),
            },
        };
        text.split(' ').map(input).collect()
    }

    #[test]
    fn each_kind_of_operator_has_the_count_of_its_multiplications_and_additions() {
        for (name, text, multiplications) in [
            ("aten::addmm", "32 8x16 16x32 =1", 8 * 16 * 32),
            ("aten::matmul", "4x1x8x16 3x16x2", 4 * 3 * 8 * 16 * 2),
            ("aten::matmul", "16 16", 16),
            (
                "aten::convolution",
                "2x4x9x9 6x2x3x3 - =2,2 =1,1 =1,1 =0 =0,0 =2",
                2 * 5 * 5 * 6 * 2 * 9,
            ),
            (
                "aten::convolution",
                "2x4x9x9 4x6x3x3 - =2,2 =1,1 =1,1 =1 =0,0 =1",
                2 * 81 * 4 * 6 * 9,
            ),
            (
                "aten::convolution_backward",
                "2x6x5x5 2x4x9x9 6x2x3x3 - =2 =1 =1 =0 =0 =2 =0,1,1",
                2 * 25 * 6 * 2 * 9,
            ),
            (
                "aten::scaled_dot_product_attention",
                "2x4x8x16 2x4x32x16 2x4x32x16",
                2 * 2 * 4 * 8 * 16 * 32,
            ),
            (
                "npu::npu_fusion_attention",
                "8x2x64 32x2x64 32x2x64 =4 =83,66,72",
                2 * 8 * 2 * 64 * 32,
            ),
        ] {
            assert_eq!(
                flops(name, &inputs(text)),
                Some(2.0 * f64::from(multiplications)),
                "{name} {text}"
            );
        }
        assert_eq!(
            [
                flops("aten::add", &inputs("8 8")),
                flops("aten::mm", &inputs("- 8"))
            ],
            [None, None]
        );
        assert_eq!(
            describe(&inputs("8x16 - 16 =1")),
            Some(["8,16;;16".into(), "fp32;;fp32".into()])
        );
    }
}
