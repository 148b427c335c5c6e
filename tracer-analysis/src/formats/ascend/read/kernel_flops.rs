//! Counts the FLOPs of matrix products and attention from the shapes that the vendor's profiler records for a kernel.
//!
//! The profiler records no attributes, so transposes, the layout of attention and its mask follow from the shapes.

use smallvec::SmallVec;

/// The format NZ pads each side of a matrix by less than this.
const MAX_PADDING: f64 = 32.0;
/// The last axis of attention's softmax statistics, whose shape is `[batch, heads, queries, 8]`.
const STATISTICS_WIDTH: f64 = 8.0;

/// A kernel's tensors as the vendor lists them, such as `8,16;;16` and `ND;ND;ND`.
#[derive(Clone, Copy, Default)]
pub struct TensorList<'a> {
    pub shapes: Option<&'a str>,
    pub formats: Option<&'a str>,
}

/// The kinds of kernel whose FLOPs can be counted.
#[derive(Clone, Copy)]
pub enum CubeKernel {
    Product,
    /// A product for each expert. Each row of the first input takes part in only one of them.
    GroupedProduct,
    Attention,
    AttentionBackward,
}

/// One tensor. In the format NZ, `sizes` are those of the plain tensor with its padding.
struct Tensor {
    sizes: SmallVec<[f64; 6]>,
    is_padded: bool,
}

impl CubeKernel {
    /// The kind that an operator's type shows.
    pub fn of(op_type: &str) -> Option<Self> {
        let is_product = op_type.contains("MatMul") || op_type.contains("Matmul");
        match op_type {
            "FlashAttentionScore" => Some(Self::Attention),
            "FlashAttentionScoreGrad" => Some(Self::AttentionBackward),
            // The first has permuted axes, and the second moves the data of a fused product.
            _ if op_type.starts_with("Transpose") || op_type.ends_with("AicpuKernel") => None,
            _ if is_product && op_type.contains("Grouped") => Some(Self::GroupedProduct),
            _ => is_product.then_some(Self::Product),
        }
    }

    /// A kernel's FLOPs, unless its shapes leave them in doubt.
    pub fn count(self, inputs: TensorList, outputs: TensorList) -> Option<i64> {
        Some(self.flops(&inputs.parse(), &outputs.parse())? as i64)
    }

    fn flops(self, inputs: &[Tensor], outputs: &[Tensor]) -> Option<f64> {
        let flops = match (self, inputs, outputs) {
            (Self::Product, [left, right, ..], [result, ..]) => {
                let Sides { depth, columns } = product_sides(left, right, Some(result))?;
                // Either side may have the batches, and a fused collective gathers the input or scatters the result.
                2.0 * (left.elements() * columns).max(result.elements() * depth)
            }
            (Self::Product, [left, right, ..], []) | (Self::GroupedProduct, [left, right, ..], [] | [_]) => {
                2.0 * left.elements() * product_sides(left, right, outputs.first())?.columns
            }
            (Self::Attention, [query, key, value, others @ ..], [statistics, ..]) => {
                attention_product(query, key, statistics, others)? * (1.0 + value.elements() / key.elements())
            }
            // The backward pass computes the scores again, and then the four gradients.
            (Self::AttentionBackward, [query, key, value, _, others @ ..], _) => {
                let statistics = others.iter().find(|tensor| tensor.is_statistics())?;
                attention_product(query, key, statistics, others)?
                    * (3.0 + 2.0 * value.elements() / key.elements())
            }
            _ => return None,
        };
        (flops >= 1.0 && flops < i64::MAX as f64).then_some(flops)
    }
}

impl TensorList<'_> {
    /// The tensors that are present. There are none if a size is not known, as in a graph with dynamic shapes.
    fn parse(self) -> Vec<Tensor> {
        let mut formats = self.formats.unwrap_or_default().split(';');
        let shapes = self.shapes.unwrap_or_default().trim_matches('"').split(';');
        let tensors: Option<Vec<Tensor>> = shapes
            .map(|shape| (shape, formats.next().unwrap_or_default()))
            .filter(|(shape, _)| !shape.is_empty())
            .map(|(shape, format)| Tensor::parse(shape, format))
            .collect();
        tensors.unwrap_or_default()
    }
}

impl Tensor {
    fn parse(shape: &str, format: &str) -> Option<Self> {
        let size = |text: &str| text.trim().parse::<u32>().ok().map(f64::from);
        let mut sizes: SmallVec<[f64; 6]> = shape.split(',').map(size).collect::<Option<_>>()?;
        let is_padded = format.contains("FRACTAL_NZ");
        if is_padded && let [.., column_blocks, row_blocks, block_rows, block_columns] = sizes[..] {
            sizes.truncate(sizes.len() - 4);
            sizes.extend([row_blocks * block_rows, column_blocks * block_columns]);
        }
        Some(Self { sizes, is_padded })
    }

    fn elements(&self) -> f64 {
        self.sizes.iter().product()
    }

    /// The last two sizes, in both orders.
    fn orientations(&self) -> Option<[[f64; 2]; 2]> {
        let [rows, columns] = *self.sizes.last_chunk()?;
        Some([[rows, columns], [columns, rows]])
    }

    fn is_statistics(&self) -> bool {
        matches!(self.sizes[..], [_, _, _, STATISTICS_WIDTH])
    }
}

/// The sides of a product's right matrix, once it has been transposed as needed.
#[derive(Clone, Copy, PartialEq)]
struct Sides {
    depth: f64,
    columns: f64,
}

/// Tries all transposes. Returns `None` if none fits, or if several fit and the result's shape is not known.
fn product_sides(left: &Tensor, right: &Tensor, result: Option<&Tensor>) -> Option<Sides> {
    let is_padded = left.is_padded || right.is_padded || result.is_some_and(|result| result.is_padded);
    let fits = |one: f64, other: f64| one == other || (is_padded && (one - other).abs() < MAX_PADDING);
    let result_columns = result.and_then(|result| result.sizes.last().copied());
    let mut candidates = SmallVec::<[Sides; 4]>::new();
    for [_, left_depth] in left.orientations()? {
        for [depth, columns] in right.orientations()? {
            if fits(left_depth, depth) && result_columns.is_none_or(|wanted| fits(wanted, columns)) {
                candidates.push(Sides { depth, columns });
            }
        }
    }
    let first = *candidates.first()?;
    (result.is_some() || candidates.iter().all(|sides| *sides == first)).then_some(first)
}

/// The FLOPs of the product of the queries and the keys. A square attention with a mask counts as causal.
///
/// Packed sequences have other statistics, and give `None`: their lengths are not recorded.
fn attention_product(query: &Tensor, key: &Tensor, statistics: &Tensor, others: &[Tensor]) -> Option<f64> {
    let [batch, heads, queries, STATISTICS_WIDTH] = statistics.sizes[..] else {
        return None;
    };
    let sequence_axis = match query.sizes[..] {
        [first, second, _] if [first, second] == [queries, batch] => 0,
        [_, second, third, _] if [second, third] == [heads, queries] => 2,
        [first, second, ..] if [first, second] == [batch, queries] => 1,
        _ => return None,
    };
    let keys = *key.sizes.get(sequence_axis)?;
    // A mask is square. The vendor's compressed causal mask has a fixed size.
    let is_mask = |tensor: &Tensor| match tensor.sizes[..] {
        [rows, columns] => rows == columns,
        [_, _, rows, columns] => [rows, columns] == [queries, keys] && tensor.sizes != query.sizes,
        _ => false,
    };
    let is_causal = queries == keys && others.iter().any(is_mask);
    Some(query.elements() * keys * if is_causal { 1.0 } else { 2.0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A shape that starts with `NZ` is in that format.
    fn flops(op_type: &str, inputs: &str, outputs: &str) -> Option<f64> {
        let parse = |list: &str| {
            let format = |shape: &str| {
                if shape.starts_with("NZ") {
                    "FRACTAL_NZ"
                } else {
                    "ND"
                }
            };
            let formats: Vec<&str> = list.split(';').map(format).collect();
            let tensors = TensorList {
                shapes: Some(&list.replace("NZ", "")),
                formats: Some(&formats.join(";")),
            };
            tensors.parse()
        };
        CubeKernel::of(op_type)?.flops(&parse(inputs), &parse(outputs))
    }

    #[test]
    fn a_product_is_counted_whatever_its_transposes_batches_and_format() {
        for (op_type, inputs, outputs, multiplications) in [
            ("MatMulV2", "64,96;96,160;160", "64,160", 64 * 96 * 160),
            ("MatMulV2", "96,64;160,96", "64,160", 64 * 96 * 160),
            ("MatMulV3", "256,64;256,64", "64,64", 64 * 256 * 64),
            ("MatMulV3", "256,64;256,64", "256,256", 256 * 64 * 256),
            ("MatMulV2", "64,96;160,96", "", 64 * 96 * 160),
            (
                "MatMulV2",
                "NZ40,8,16,16;NZ4,8,16,16",
                "NZ4,40,16,16",
                640 * 128 * 64,
            ),
            (
                "BatchMatMulV2",
                "3,5,64,96;96,160",
                "3,5,64,160",
                15 * 64 * 96 * 160,
            ),
            ("BatchMatMulV2", "64,96;7,96,160", "7,64,160", 7 * 64 * 96 * 160),
            ("GroupedMatmul", "512,96;8,96,160;;;8", "512,160", 512 * 96 * 160),
            ("GroupedMatmul", "512,96;512,160;;;8", "8,96,160", 512 * 96 * 160),
            (
                "AllGatherMatmul",
                "64,96;96,160",
                "256,160;256,96",
                256 * 96 * 160,
            ),
            ("MatmulReduceScatter", "256,96;96,160", "64,160", 256 * 96 * 160),
        ] {
            let expected = Some(2.0 * f64::from(multiplications));
            assert_eq!(flops(op_type, inputs, outputs), expected, "{op_type} {inputs}");
        }
    }

    #[test]
    fn attention_is_counted_in_each_layout_and_halved_by_a_causal_mask() {
        let one_product = 2.0 * f64::from(2 * 4 * 128 * 128 * 32);
        for query in ["128,2,128", "2,128,128", "2,4,128,32", "2,128,4,32"] {
            let inputs = format!("{query};{query};{query}");
            let forward = |mask| flops("FlashAttentionScore", &format!("{inputs};;;;{mask}"), "2,4,128,8");
            assert_eq!(forward(""), Some(2.0 * one_product), "{query}");
            assert_eq!(forward("2048,2048"), Some(one_product), "{query}");
            let backward = format!("{inputs};{query};2,4,128,8;2,4,128,8;;{query}");
            assert_eq!(
                flops("FlashAttentionScoreGrad", &backward, ""),
                Some(5.0 * one_product)
            );
        }
        let with_longer_keys = "2,4,128,32;2,1,512,32;2,1,512,32;;;;2048,2048";
        assert_eq!(
            flops("FlashAttentionScore", with_longer_keys, "2,4,128,8"),
            Some(8.0 * one_product)
        );
    }

    #[test]
    fn shapes_that_leave_doubt_give_no_count() {
        for (op_type, inputs, outputs) in [
            ("MatMulV2", "256,64;256,64", ""),
            ("MatMulV2", "4096,4096", ""),
            ("MatMulV2", "-1,96;96,160", "-1,160"),
            ("MatMulV2", "64,96;100,160", "64,160"),
            ("MatMulV2", "4000000000,4000000000;4000000000,4000000000", ""),
            ("GroupedMatmul", "64,96;96,96;96,96;96,96", "64,96;96,96"),
            ("FlashAttentionScore", "512,4,32;512,4,32;512,4,32", "512,4,8"),
            ("FlashAttentionScore", "0,0,0;0,0,0;0,0,0", "0,0,0,8"),
            ("Add", "64,64;64,64", "64,64"),
        ] {
            assert_eq!(flops(op_type, inputs, outputs), None, "{op_type} {inputs}");
        }
    }
}
