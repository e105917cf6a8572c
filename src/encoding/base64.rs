//! Base64 at SIMD speed. The crate's own `STANDARD` engine is scalar, and 4 to 8 times slower.

use std::sync::LazyLock;

use base64::engine::general_purpose::PAD_INDIFFERENT;
use base64::{DecodeError, Engine};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static ENGINE: LazyLock<base64::engine::Simd> =
    LazyLock::new(|| base64::engine::Simd::standard(PAD_INDIFFERENT));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static ENGINE: LazyLock<base64::engine::GeneralPurpose> =
    LazyLock::new(|| base64::engine::GeneralPurpose::new(&base64::alphabet::STANDARD, PAD_INDIFFERENT));

/// Reads either alphabet, padded or not, and wrapped into lines or not.
pub(crate) fn decode(text: &[u8]) -> Result<Vec<u8>, DecodeError> {
    ENGINE.decode(text).or_else(|_| {
        let symbols = text.iter().filter(|byte| !byte.is_ascii_whitespace());
        let standard = symbols.map(|&byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        });
        ENGINE.decode(standard.collect::<Vec<u8>>())
    })
}

/// The standard alphabet, padded.
pub(crate) fn encode(bytes: &[u8]) -> String {
    ENGINE.encode(bytes)
}

/// Appends what [`encode`] gives.
pub(crate) fn append(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + encoded_size(bytes.len()), 0);
    ENGINE.encode_slice(bytes, &mut out[start..]).expect("the buffer has the encoded size");
}

pub(crate) fn encoded_size(bytes: usize) -> usize {
    bytes.div_ceil(3) * 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_bytes() {
        for text in ["+//+/w==", "+//+/w", "-__-_w==", "+//+\r\n/w==\n"] {
            assert_eq!(decode(text.as_bytes()).unwrap(), [0xFB, 0xFF, 0xFE, 0xFF], "{text}");
        }
        assert!(decode(b"%%%").is_err());
    }
}
