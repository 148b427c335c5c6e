//! Encodes the start or the end of one torch operator, in the format of [`tracer_common::operator`].

use core::sync::atomic::{AtomicUsize, Ordering};

use tracer_common::operator::{Edge, input};
use zerocopy::IntoBytes;

use crate::record_function::{self, RecordFunction};
use crate::sys;

const MAX_NAME_BYTES: usize = 96;
/// The room for an operator's name and inputs together.
const PAYLOAD_BYTES: usize = 224;
/// A longer list is recorded as an input of another type, and a longer string is cut.
const MAX_LIST_LENGTH: usize = 8;
const MAX_DIMENSIONS: u64 = 64;

const WORD_BYTES: usize = 8;
/// The size of torch's `IValue`, which is a word and then a tag. For a tensor, a list or a string, the word points
/// to an object.
const VALUE_BYTES: usize = 16;
/// A tensor holds up to this many sizes in itself. For more, it holds a pointer to them.
const INLINE_SIZES: u64 = 5;

/// The fields of an [`InputLayout`] in their order, as python/operators.py sends them.
pub type LayoutWords = [usize; 9];

static LAYOUT: [AtomicUsize; 9] = [const { AtomicUsize::new(0) }; 9];

/// Where this build of torch keeps an operator's inputs, and the tags by which it tells their types.
struct InputLayout {
    /// In a `RecordFunction`: the address of the inputs, and then their number.
    inputs_offset: usize,
    /// In a tensor: the number of dimensions, and then the sizes.
    rank_offset: usize,
    /// In a tensor: its `ScalarType`.
    data_type_offset: usize,
    /// In a list or a string: the address of its contents. In a list, the address of their end follows.
    contents_offset: usize,
    tensor_tag: usize,
    integer_tag: usize,
    boolean_tag: usize,
    list_tag: usize,
    string_tag: usize,
}

/// Sets the layout that [`OperatorItem::put_inputs`] uses from now on.
pub fn set_layout(words: LayoutWords) {
    for (field, word) in LAYOUT.iter().zip(words) {
        field.store(word, Ordering::Relaxed);
    }
}

impl InputLayout {
    fn load() -> Self {
        let words = LAYOUT.each_ref().map(|field| field.load(Ordering::Relaxed));
        Self {
            inputs_offset: words[0],
            rank_offset: words[1],
            data_type_offset: words[2],
            contents_offset: words[3],
            tensor_tag: words[4],
            integer_tag: words[5],
            boolean_tag: words[6],
            list_tag: words[7],
            string_tag: words[8],
        }
    }

    /// Returns the value of an integer or a boolean, and `None` for any other type.
    ///
    /// # Safety
    /// There is an `IValue` at the address `value`.
    unsafe fn number_at(&self, value: usize) -> Option<u64> {
        // SAFETY: the caller guarantees the value, and its word is read as the type that its tag names.
        unsafe {
            let tag = tag_at(value);
            if tag == self.integer_tag {
                Some(read::<u64>(value))
            } else if tag == self.boolean_tag {
                Some(read::<u8>(value).into())
            } else {
                None
            }
        }
    }
}

/// One encoded start or end of an operator. Its size is fixed, so that the job's threads need not allocate.
#[derive(Clone, Copy)]
pub struct OperatorItem {
    header: Edge,
    /// The name, and then the inputs.
    payload: [u8; PAYLOAD_BYTES],
    payload_length: usize,
}

impl OperatorItem {
    pub fn end(record: RecordFunction) -> Self {
        Self {
            header: Edge {
                record: record as u64,
                ..Edge::default()
            },
            payload: [0; PAYLOAD_BYTES],
            payload_length: 0,
        }
    }

    /// A start differs from an end in that it has a name.
    ///
    /// # Safety
    /// `record` is what a start callback that is still running was given.
    pub unsafe fn start(record: RecordFunction) -> Self {
        let mut item = Self::end(record);
        // SAFETY: the caller guarantees it.
        for byte in unsafe { record_function::name(record, MAX_NAME_BYTES) } {
            item.put_byte(*byte);
        }
        item.header.name_bytes = item.payload_length as u16;
        item
    }

    /// Completes the header, with the present time and the calling thread.
    pub fn finish(&mut self) {
        self.header.input_bytes = (self.payload_length as u16).saturating_sub(self.header.name_bytes);
        self.header.time = sys::wall_time();
        self.header.tid = sys::thread_id();
    }

    /// The bytes that the tracer is sent: the header, and the part of the payload that is in use.
    pub fn encoded_parts(&self) -> [&[u8]; 2] {
        let payload = self.payload.get(..self.payload_length).unwrap_or(&[]);
        [self.header.as_bytes(), payload]
    }

    /// # Safety
    /// `record` is an operator's, in its start callback, and [`set_layout`] was given the layout of this torch.
    pub unsafe fn put_inputs(&mut self, record: RecordFunction) {
        let layout = InputLayout::load();
        // SAFETY: the caller guarantees the record and the layout. Each object is read as the type that its tag names.
        unsafe {
            let [first_value, count] = read::<[usize; 2]>(record as usize + layout.inputs_offset);
            // Each input takes at least one byte, so no more than this can fit.
            for index in 0..count.min(PAYLOAD_BYTES) {
                let value = first_value + index * VALUE_BYTES;
                let object = read::<usize>(value);
                let tag = tag_at(value);
                if tag == layout.tensor_tag {
                    self.put_tensor(&layout, object);
                } else if let Some(number) = layout.number_at(value) {
                    self.put_list_header(1);
                    self.put_number(number);
                } else if tag == layout.string_tag {
                    self.put_string(&layout, object);
                } else if tag == layout.list_tag {
                    self.put_list(&layout, object);
                } else {
                    self.put_number(input::OTHER);
                }
            }
        }
    }

    /// # Safety
    /// `tensor` is the address of a live tensor with this layout.
    unsafe fn put_tensor(&mut self, layout: &InputLayout, tensor: usize) {
        // SAFETY: each read is of a member of the tensor, or of one of its `rank` sizes.
        unsafe {
            let rank = read::<u64>(tensor + layout.rank_offset);
            let sizes_field = tensor + layout.rank_offset + WORD_BYTES;
            let sizes = if rank > INLINE_SIZES {
                read(sizes_field)
            } else {
                sizes_field
            };
            self.put_number(input::TENSOR);
            self.put_number(read::<u16>(tensor + layout.data_type_offset).into());
            self.put_number(rank);
            for dimension in 0..rank.min(MAX_DIMENSIONS) as usize {
                self.put_number(read(sizes + dimension * WORD_BYTES));
            }
        }
    }

    /// # Safety
    /// `string` is the address of a live string with this layout.
    unsafe fn put_string(&mut self, layout: &InputLayout, string: usize) {
        // SAFETY: that member points to the characters, which end in a NUL.
        let characters = unsafe { sys::text_bytes(read(string + layout.contents_offset), MAX_LIST_LENGTH) };
        self.put_list_header(characters.len());
        for character in characters {
            self.put_number(u64::from(*character));
        }
    }

    /// Only a short list of numbers is recorded.
    ///
    /// # Safety
    /// `list` is the address of a live list with this layout.
    unsafe fn put_list(&mut self, layout: &InputLayout, list: usize) {
        // SAFETY: those are members of the list.
        let [start, end] = unsafe { read::<[usize; 2]>(list + layout.contents_offset) };
        let length = (end - start) / VALUE_BYTES;
        // SAFETY: there are `length` values from `start` on.
        let numbers = (0..length).map(|index| unsafe { layout.number_at(start + index * VALUE_BYTES) });
        if length <= MAX_LIST_LENGTH && numbers.clone().all(|number| number.is_some()) {
            self.put_list_header(length);
            for number in numbers.flatten() {
                self.put_number(number);
            }
        } else {
            self.put_number(input::OTHER);
        }
    }

    fn put_list_header(&mut self, length: usize) {
        self.put_number(input::NUMBERS);
        self.put_number(length as u64);
    }

    /// Writes LEB128.
    fn put_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.put_byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.put_byte(number as u8);
    }

    /// What does not fit is left out, which the reader notices.
    fn put_byte(&mut self, byte: u8) {
        if let Some(slot) = self.payload.get_mut(self.payload_length) {
            *slot = byte;
            self.payload_length += 1;
        }
    }
}

/// # Safety
/// There is an `IValue` at the address `value`.
unsafe fn tag_at(value: usize) -> usize {
    // SAFETY: the tag follows the value's word.
    unsafe { read::<u32>(value + WORD_BYTES) as usize }
}

/// # Safety
/// There is a `T` at the address.
unsafe fn read<T: Copy>(address: usize) -> T {
    // SAFETY: the caller guarantees it.
    unsafe { (address as *const T).read_unaligned() }
}
