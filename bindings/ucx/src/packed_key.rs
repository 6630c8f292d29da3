//! The framing of a packed remote key, as `ucp_rkey.c` has it from UCX 1.13 to 1.23: a 64-bit map
//! of memory domains, a memory type, and for each domain a length byte and that many bytes.

use kvgate_ucx_sys as sys;

/// More than any one domain's key, whose length fits a byte.
const PADDING_BYTES: usize = 256;
/// `UCS_SYS_DEVICE_ID_UNKNOWN`, which ends the optional list of devices after the domains.
const PADDING: u8 = 0xff;

/// The map of the memory domains that the key's region is registered with.
pub(crate) fn memory_domains(packed: &[u8]) -> Option<u64> {
    packed.first_chunk().copied().map(u64::from_ne_bytes)
}

/// Whether the key's region is on an NVIDIA GPU.
pub(crate) fn is_cuda(packed: &[u8]) -> bool {
    packed.get(size_of::<u64>()).is_some_and(|&kind| u32::from(kind) == sys::UCS_MEMORY_TYPE_CUDA)
}

/// A copy of the key that UCX cannot read past, or `None` if the key is cut short.
///
/// `ucp_ep_rkey_unpack` takes no length. It trusts the lengths inside the key, and each domain
/// reads its own fixed size whatever its length byte says.
pub(crate) fn checked_and_padded(packed: &[u8]) -> Option<Vec<u8>> {
    let (&memory_type, mut rest) = packed.get(size_of::<u64>()..)?.split_first()?;
    for _ in 0..memory_domains(packed)?.count_ones() {
        let (&len, domain_key) = rest.split_first()?;
        rest = domain_key.get(len.into()..)?;
    }
    let known_types = [sys::UCS_MEMORY_TYPE_HOST, sys::UCS_MEMORY_TYPE_CUDA];
    known_types.contains(&memory_type.into()).then(|| [packed, &[PADDING; PADDING_BYTES]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_truncation_of_a_key_is_refused() {
        let key = [&0b101_u64.to_ne_bytes()[..], &[0], &[2, 7, 7], &[1, 7]].concat();
        assert!(checked_and_padded(&key).is_some_and(|padded| padded.starts_with(&key)));
        assert!((0..key.len()).all(|len| checked_and_padded(&key[..len]).is_none()));
        assert!(checked_and_padded(&[0, 0, 0, 0, 0, 0, 0, 0, 200]).is_none());
    }
}
