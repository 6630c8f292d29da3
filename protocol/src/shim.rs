//! What a gateway and a decode shim say to each other.

use bytes::Bytes;
use http::HeaderName;
use prost::Message;
use ring::hmac;

#[allow(
    missing_docs,
    unreachable_pub,
    clippy::all,
    clippy::too_many_lines,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/kvgate.shim.v1.rs"));
}

pub use generated::{
    Accounts, Cancel, DescribeRequest, Description, DrainReply, DrainRequest, GrantDrain,
    LinkReply, LinkRequest, LinkStatus, Offer, Phase, Reserve, WatchRequest,
    link_request::Action,
    shim_client::ShimClient,
    shim_server::{Shim, ShimServer},
};

/// On a shim's `/health`: its incarnation. This is how a gateway knows a shim from an engine.
pub const INCARNATION_HEADER: HeaderName = HeaderName::from_static("x-kvgate-shim");
/// On a request to a shim: the slot that was reserved for it.
pub const SLOT_HEADER: HeaderName = HeaderName::from_static("x-kvgate-slot");

const TAG_BYTES: usize = 32;

/// Signs and checks the requests on one shim's link.
pub struct LinkKey(hmac::Key);

impl LinkKey {
    /// From [`Description::link_key`].
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    /// The request with its MAC.
    pub fn seal(&self, request: &LinkRequest) -> Bytes {
        let mut sealed = request.encode_to_vec();
        let tag = hmac::sign(&self.0, &sealed);
        sealed.extend_from_slice(tag.as_ref());
        sealed.into()
    }

    /// The request, if its MAC is right.
    pub fn open(&self, mut sealed: Bytes) -> Option<LinkRequest> {
        let tag = sealed.split_off(sealed.len().checked_sub(TAG_BYTES)?);
        hmac::verify(&self.0, &sealed, &tag).ok()?;
        LinkRequest::decode(sealed).ok()
    }
}

impl LinkStatus {
    /// As a reply on the link.
    pub fn to_reply(self) -> Bytes {
        LinkReply { status: self.into() }.encode_to_vec().into()
    }

    /// From a reply on the link.
    pub fn of_reply(reply: Bytes) -> Self {
        LinkReply::decode(reply).unwrap_or_default().status()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unchanged_request_opens_and_only_with_its_key() {
        let request =
            LinkRequest { slot: "s".into(), ttl_ms: 5, action: Some(Action::Cancel(Cancel {})) };
        let key = LinkKey::new(b"one");
        let sealed = LinkKey::new(b"one").seal(&request);
        assert_eq!(key.open(sealed.clone()), Some(request));
        assert_eq!(LinkKey::new(b"two").open(sealed.clone()), None);
        for at in 0..sealed.len() {
            let mut changed = sealed.to_vec();
            changed[at] ^= 1;
            assert_eq!((key.open(changed.into()), key.open(sealed.slice(..at))), (None, None));
        }
    }
}
