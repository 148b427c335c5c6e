//! An operator's inputs, and the arithmetic that they imply.

/// torch's `ScalarType`.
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

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Tensor {
        data_type: u64,
        sizes: Vec<i64>,
    },
    /// An integer or a truth value, a short list of them, or the characters of a string.
    Numbers(Vec<i64>),
    Other,
}

impl Input {
    /// An optional tensor that is not there has no type.
    fn tensor(&self) -> Option<(&'static str, &[i64])> {
        let Self::Tensor { data_type, sizes } = self else {
            return None;
        };
        let name = TYPES
            .get(*data_type as usize)
            .filter(|it| !it.is_empty())
            .copied();
        name.or((sizes[..] != [0]).then_some("other"))
            .map(|name| (name, &sizes[..]))
    }
}

/// The shapes and the types, as the vendor writes them: `8,16;;16` has an input that is no tensor in the middle.
pub fn describe(inputs: &[Input]) -> Option<[String; 2]> {
    let tensors = &inputs[..=inputs.iter().rposition(|it| it.tensor().is_some())?];
    let join = |part: fn((&str, &[i64])) -> String| {
        tensors
            .iter()
            .map(|it| it.tensor().map(part).unwrap_or_default())
            .collect::<Vec<_>>()
            .join(";")
    };
    Some([
        join(|(_, sizes)| sizes.iter().map(i64::to_string).collect::<Vec<_>>().join(",")),
        join(|(name, _)| name.into()),
    ])
}

/// For matrix products, convolutions and attention. A multiplication and an addition are two, and no mask is taken off.
pub fn flops(operator: &str, inputs: &[Input]) -> Option<f64> {
    let sizes = |at: usize| inputs.get(at)?.tensor().map(|it| it.1);
    let numbers = |at: usize| {
        if let Input::Numbers(it) = inputs.get(at)? {
            Some(&it[..])
        } else {
            None
        }
    };
    let count = |sizes: &[i64]| sizes.iter().map(|it| *it as f64).product::<f64>();
    let wanted = |at| Some(numbers(at)?.iter().take(2).sum::<i64>() as f64);
    let (space, name) = operator.split_once("::")?;
    Some(match name {
        _ if !["aten", "npu", "mindspeed"].contains(&space) => return None,
        "mm" | "bmm" | "matmul" => product(sizes(0)?, sizes(1)?)?,
        "addmm" | "baddbmm" | "addbmm" => product(sizes(1)?, sizes(2)?)?,
        "matmul_backward" => product(sizes(1)?, sizes(2)?)? * wanted(3)?,
        "linear" | "npu_linear" => 2.0 * count(sizes(0)?) * *sizes(1)?.first()? as f64,
        "convolution" => {
            let (input, weight) = (sizes(0)?, sizes(1)?);
            let along = |at: usize, axis: usize| {
                numbers(at)
                    .and_then(|it| it.get(axis).or(it.first()))
                    .map(|it| *it as f64)
            };
            let length = |(axis, (size, kernel)): (usize, (&i64, &i64))| {
                let reach = along(5, axis)? * (*kernel as f64 - 1.0) + 1.0;
                Some(((*size as f64 + 2.0 * along(4, axis)? - reach) / along(3, axis)?).floor() + 1.0)
            };
            let places = match numbers(6)? {
                [0] => input
                    .get(2..)?
                    .iter()
                    .zip(weight.get(2..)?)
                    .enumerate()
                    .map(length)
                    .product::<Option<f64>>()?,
                _ => count(input.get(2..)?),
            };
            2.0 * *input.first()? as f64 * places * count(weight)
        }
        "convolution_backward" => {
            let side = sizes(usize::from(numbers(7)? != [0]))?;
            2.0 * count(side) / *side.get(1)? as f64 * count(sizes(2)?) * wanted(10)?
        }
        "npu_fusion_attention" | "npu_fusion_attention_grad" => {
            let is_backward = name.ends_with("_grad");
            let layout = numbers(4 + usize::from(is_backward))?;
            let keys = sizes(1)?.get(layout.iter().position(|it| *it == i64::from(b'S'))?)?;
            (if is_backward { 10.0 } else { 4.0 }) * count(sizes(0)?) * *keys as f64
        }
        _ if name.contains("scaled_dot_product") && name.contains("attention") => {
            let first = usize::from(name.ends_with("_backward"));
            [4.0, 10.0][first] * count(sizes(first)?) * *sizes(first + 1)?.iter().rev().nth(1)? as f64
        }
        _ => return None,
    })
    .filter(|flops| flops.is_finite() && *flops > 0.0)
}

/// By the rules of `torch.matmul`.
fn product(left: &[i64], right: &[i64]) -> Option<f64> {
    let from_end = |sizes: &[i64], nth: usize| sizes.iter().rev().nth(nth).map_or(1.0, |it| *it as f64);
    let batches: f64 = (2..left.len().max(right.len()))
        .map(|nth| from_end(left, nth).max(from_end(right, nth)))
        .product();
    let columns = if right.len() > 1 { from_end(right, 0) } else { 1.0 };
    Some(2.0 * batches * from_end(left, 1) * *left.last()? as f64 * columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `8x16 -`, or `=1,1` for numbers.
    fn inputs(text: &str) -> Vec<Input> {
        let numbers = |text: &str, mark| text.split(mark).map(|it| it.parse().unwrap()).collect();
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
