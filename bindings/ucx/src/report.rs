//! Captures the reports that UCX prints to a C stream.

use std::{ptr, slice};

/// What `print` writes to the stream that it is given. Empty if there is no memory for a stream.
pub(crate) fn capture(print: impl FnOnce(*mut libc::FILE)) -> String {
    let mut text = ptr::null_mut();
    let mut len = 0;
    // SAFETY: closing the stream leaves `len` bytes at `text`, which are ours to free.
    unsafe {
        let stream = libc::open_memstream(&mut text, &mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        if text.is_null() {
            return String::new();
        }
        let report = String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into_owned();
        libc::free(text.cast());
        report
    }
}
