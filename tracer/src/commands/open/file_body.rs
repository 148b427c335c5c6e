//! The body of a response, which is read from a file while it is sent.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use hyper::body::{Body, Bytes, Frame, SizeHint};

const CHUNK_BYTES: u64 = 256 << 10;

/// A file from its start to where it ended when the request came. The default is empty.
#[derive(Default)]
pub(super) struct FileBody {
    /// Other responses may read the same file.
    file: Option<Arc<Mutex<File>>>,
    sent: u64,
    length: u64,
}

impl FileBody {
    pub fn of(file: Arc<Mutex<File>>) -> io::Result<Self> {
        let length = file
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .metadata()?
            .len();
        Ok(Self {
            file: Some(file),
            sent: 0,
            length,
        })
    }

    fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.file.as_ref().filter(|_| self.sent < self.length) else {
            return Ok(None);
        };
        let mut chunk = vec![0; (self.length - self.sent).min(CHUNK_BYTES) as usize];
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.sent))?;
        file.read_exact(&mut chunk)?;
        self.sent += chunk.len() as u64;
        Ok(Some(chunk))
    }
}

impl Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    /// The read blocks, which delays only the other requests of the same browser.
    fn poll_frame(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let chunk = self.get_mut().next_chunk().transpose();
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk?.into()))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.length - self.sent)
    }
}
