//! Which device, port and GID to use.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use crate::Error;

/// A choice written `DEVICE[:PORT[:GID_INDEX]]`. What is left open is chosen automatically.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    device: Option<String>,
    port: Option<u8>,
    gid_index: Option<u8>,
}

/// One GID of one port.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) gid_index: u8,
    pub(crate) gid: Ipv6Addr,
    pub(crate) lid: u16,
    pub(crate) mtu: u32,
    pub(crate) is_active: bool,
    pub(crate) is_ethernet: bool,
    pub(crate) is_roce_v2: bool,
    /// Whether its packets need a global route header even inside their subnet.
    pub(crate) requires_grh: bool,
}

impl Port {
    /// Ranks ports, higher first: the GID of our own address, then InfiniBand, then a routable GID.
    fn preference(&self, own_address: Option<IpAddr>) -> impl Ord + use<> {
        let address = self.gid.to_canonical();
        let is_routable = self.is_roce_v2 && !self.gid.is_unicast_link_local();
        let is_ours = self.is_roce_v2 && Some(address) == own_address;
        (is_ours, !self.is_ethernet, is_routable, address.is_ipv4(), self.is_roce_v2)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, number, gid_index, gid, .. } = self;
        let state = if self.is_active { "" } else { ", down" };
        write!(f, "{device}:{number}:{gid_index} ({}{state})", gid.to_canonical())
    }
}

impl Selection {
    /// Picks among the most preferred active ports that match: the first for rank 0, and so on.
    pub(crate) fn choose<'a>(
        &self,
        ports: &'a [Port],
        own_address: Option<IpAddr>,
        rank: usize,
    ) -> Result<&'a Port, Error> {
        let matches = |port: &&Port| {
            port.is_active
                && self.device.as_ref().is_none_or(|device| *device == port.device)
                && self.port.is_none_or(|number| number == port.number)
                && self.gid_index.is_none_or(|index| index == port.gid_index)
        };
        let mut best: Vec<_> = ports.iter().filter(matches).collect();
        let highest = best.iter().map(|port| port.preference(own_address)).max();
        best.retain(|port| Some(port.preference(own_address)) == highest);
        // A port's further GIDs add no bandwidth.
        best.dedup_by_key(|port| (&port.device, port.number));
        rank.checked_rem(best.len()).map(|index| best[index]).ok_or_else(|| match ports {
            [] => Error::NoDevice,
            _ => Error::NoMatch {
                wanted: self.to_string(),
                found: ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", "),
            },
        })
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.device.as_deref().unwrap_or("any device"))?;
        [self.port, self.gid_index].iter().flatten().try_for_each(|number| write!(f, ":{number}"))
    }
}

impl FromStr for Selection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || Error::Misuse("expected DEVICE[:PORT[:GID_INDEX]], such as mlx5_0:1:3");
        let mut parts = text.trim().splitn(3, ':');
        let device = parts.next().filter(|name| !name.is_empty()).ok_or_else(invalid)?;
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| invalid());
        Ok(Self { device: Some(device.into()), port: number()?, gid_index: number()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roce(device: &str, gid_index: u8, gid: &str) -> Port {
        Port {
            device: device.into(),
            number: 1,
            gid_index,
            gid: gid.parse().unwrap(),
            lid: 0,
            mtu: 3,
            is_active: device != "off",
            is_ethernet: true,
            is_roce_v2: gid_index % 2 == 1,
            requires_grh: false,
        }
    }

    fn chosen(selection: Option<&str>, own_address: &str) -> String {
        let ports = [
            roce("off", 3, "::ffff:192.0.2.9"),
            roce("a", 0, "fe80::1"),
            roce("a", 1, "fe80::1"),
            roce("a", 2, "::ffff:192.0.2.1"),
            roce("a", 3, "::ffff:192.0.2.1"),
            roce("b", 3, "::ffff:192.0.2.2"),
        ];
        let selection: Selection = selection.map(|text| text.parse().unwrap()).unwrap_or_default();
        let port = selection.choose(&ports, own_address.parse().ok(), 0);
        port.map_or_else(|error| error.to_string(), Port::to_string)
    }

    #[test]
    fn our_own_address_wins_and_then_a_routable_gid() {
        assert_eq!(chosen(None, "192.0.2.2"), "b:1:3 (192.0.2.2)");
        assert_eq!(chosen(None, "127.0.0.1"), "a:1:3 (192.0.2.1)");
        assert_eq!(chosen(Some("a:1:0"), "192.0.2.2"), "a:1:0 (fe80::1)");
    }

    #[test]
    fn ranks_take_equal_ports_in_turn_unless_one_has_our_address() {
        let ports = [
            roce("a", 3, "::ffff:192.0.2.1"),
            roce("a", 5, "::ffff:192.0.2.5"),
            roce("b", 3, "::ffff:192.0.2.2"),
            roce("c", 1, "fe80::1"),
        ];
        let devices = |own_address: &str| {
            let choose = |rank| Selection::default().choose(&ports, own_address.parse().ok(), rank);
            [0, 1, 2].map(|rank| &*choose(rank).unwrap().device)
        };
        assert_eq!(devices("127.0.0.1"), ["a", "b", "a"]);
        assert_eq!(devices("192.0.2.2"), ["b", "b", "b"]);
    }

    #[test]
    fn a_choice_that_fits_nothing_lists_what_there_is() {
        let refusal = chosen(Some("off:1"), "");
        assert!(refusal.contains("matches off:1; there are: off:1:3 (192.0.2.9, down), a:1:0"));
        for text in ["", ":1", "a:", "a:x", "a:1:256", "a:1:2:3"] {
            assert!(text.parse::<Selection>().is_err(), "{text:?}");
        }
    }
}
