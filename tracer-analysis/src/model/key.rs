//! The names of the slice arguments that code reads or writes. A slice may have others, which are only shown.

use super::name::{Name, name};

/// The algorithm that HCCL chose for a collective.
pub const ALGORITHM: Name = name!("algorithm");
/// The size of a collective, a copy or an allocation.
pub const BYTES: Name = name!("bytes");
/// The name of a collective's communicator.
pub const COMMUNICATOR: Name = name!("communicator");
/// The handle by which the job refers to a communicator.
pub const COMMUNICATOR_HANDLE: Name = name!("communicator_handle");
/// MSPTI's id, which is the same on a launch and on the work that it launched.
pub const CORRELATION_ID: Name = name!("correlation_id");
/// The number of elements in a collective.
pub const COUNT: Name = name!("count");
/// The type of a collective's elements.
pub const DATA_TYPE: Name = name!("data_type");
/// The id of the device, where the track does not give it.
pub const DEVICE: Name = name!("device");
/// Whether a copy goes to the device, from it or within it.
pub const DIRECTION: Name = name!("direction");
/// The mstx domain of a marker.
pub const DOMAIN: Name = name!("domain");
/// The source file of a Python frame.
pub const FILE: Name = name!("file");
/// A flag on a kernel that both computes and communicates.
pub const FUSED: Name = name!("fused");
/// The generation that a garbage collection collected.
pub const GENERATION: Name = name!("generation");
/// A flag on a kernel that carries out a collective, and so does not count as computing.
pub const IN_COLLECTIVE: Name = name!("in_collective");
/// The name that a launch gives its kernel.
pub const KERNEL: Name = name!("kernel");
/// The kind of core that a kernel ran on.
pub const KERNEL_TYPE: Name = name!("kernel_type");
/// The line number of a Python frame.
pub const LINE: Name = name!("line");
/// The id of a marker, which is the same on the host and on the device.
pub const MARKER_ID: Name = name!("marker_id");
/// The rank at the other end of a send or a receive, as its communicator numbers it.
pub const PEER: Name = name!("peer");
/// How long an operator waited in the framework's task queue.
pub const QUEUE_DELAY: Name = name!("queue_delay_ns");
/// The rank of this process in a collective's process group.
pub const RANK_IN_GROUP: Name = name!("rank_in_group");
/// The framework's sequence number of a collective.
pub const SEQUENCE: Name = name!("sequence");
/// The status that a call returned.
pub const STATUS: Name = name!("status");
/// The id of the stream, where the track does not give it.
pub const STREAM: Name = name!("stream");
/// The handle by which the job refers to a stream.
pub const STREAM_HANDLE: Name = name!("stream_handle");
/// A kernel's symbol in its binary, where that says more than the slice's name.
pub const SYMBOL: Name = name!("symbol");

// The next keys come from the bridge to Python, or from an imported capture.

/// The change in the number of blocks of memory that a line holds.
pub const BLOCKS: Name = name!("blocks");
/// The total time of the kernels that an operator with FLOPs launched.
pub const DEVICE_TIME: Name = name!("device_ns");
/// A flag on a block of memory that was allocated before recording began.
pub const EARLIER: Name = name!("earlier");
/// The number of floating-point operations of an operator, or of a kernel in an imported capture.
pub const FLOPS: Name = name!("flops");
/// The function that a line of Python is in.
pub const FUNCTION: Name = name!("function");
/// The shapes of an operator's inputs, such as `8,16;16`.
pub const INPUT_SHAPES: Name = name!("input_shapes");
/// The data types of an operator's inputs, such as `fp16;fp16`.
pub const INPUT_TYPES: Name = name!("input_types");
/// The name of the model's module that a range or a kernel belongs to.
pub const MODULE: Name = name!("module");
/// The framework's operator that a kernel was launched for.
pub const OPERATOR: Name = name!("operator");
/// The number of steps between two lists of the blocks of memory.
pub const STEPS: Name = name!("steps");

// The next keys are found only in imported captures.

/// The number of blocks that a kernel's work is divided into. A core runs one block at a time.
pub const BLOCK_DIM: Name = name!("block_dim");
/// The shapes of the inputs of the operator that a kernel was launched for, which may differ from the kernel's.
pub const OPERATOR_SHAPES: Name = name!("operator_shapes");
/// Whether a kernel's shapes are `static` or `dynamic`.
pub const OP_STATE: Name = name!("op_state");
/// The type of a kernel's operator, such as `MatMulV2`.
pub const OP_TYPE: Name = name!("op_type");
/// The operation of a collective, where its name does not give it. NCCL runs an all-to-all as a `SendRecv` kernel.
pub const OPERATION: Name = name!("operation");
/// The share of a kernel's time, in thousandths, for which the busiest unit of its core worked.
pub const PIPE_PERMILLE: Name = name!("busiest_pipe_permille");
/// The unit of a kernel's core that comes nearest to its target of use, such as `mte2`.
pub const PIPE: Name = name!("pipe");
/// How much of its target that unit reaches, in thousandths.
pub const PIPE_TARGET_PERMILLE: Name = name!("pipe_target_permille");
/// How long after the framework's request a kernel or a collective started, if the capture lacks its launch.
pub const REQUEST_DELAY: Name = name!("request_delay_ns");
/// The rate at which a collective moved data by SDMA.
pub const SDMA_RATE: Name = name!("sdma_mb_per_s");
/// The cells of a kernel's row that no other argument holds, separated by `|`. The rank names their columns.
pub const TABLE_CELLS: Name = name!("table_cells");
/// How long a collective moved data.
pub const TRANSIT: Name = name!("transit_ns");
