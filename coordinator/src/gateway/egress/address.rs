//! Classifies IP addresses as public, private or forbidden, following IANA's registries of special-purpose ranges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Public,
    /// Reachable only if the operator names the host.
    Private,
    /// Never reachable: addresses that name no host, and link-local ones, where clouds serve their credentials.
    Forbidden,
}

pub fn scope(address: IpAddr) -> Scope {
    match address {
        IpAddr::V4(address) => scope_v4(address),
        IpAddr::V6(address) => scope_v6(address),
    }
}

fn scope_v4(address: Ipv4Addr) -> Scope {
    match address.octets() {
        // Unspecified, link-local, and multicast with all that is reserved above it.
        [0, ..] | [169, 254, ..] | [224..=255, ..] => Scope::Forbidden,
        // Private, loopback and carrier-grade NAT.
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [127, ..] | [100, 64..=127, ..] => Scope::Private,
        // Protocol assignments, documentation, benchmarking and 6to4 relays.
        [192, 0, 0 | 2, _] | [198, 51, 100, _] | [203, 0, 113, _] | [198, 18 | 19, ..] | [192, 88, 99, _] => {
            Scope::Private
        }
        // Azure's platform address, which only looks public.
        [168, 63, 129, 16] => Scope::Forbidden,
        _ => Scope::Public,
    }
}

fn scope_v6(address: Ipv6Addr) -> Scope {
    let embedded = |high: u16, low: u16| scope_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Scope::Private,
        // Addresses that embed an IPv4 address get its scope: IPv4-mapped, NAT64 and 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            embedded(high, low)
        }
        // Unspecified and the obsolete forms of IPv4, link-local, multicast, and the metadata service of EC2.
        [0, ..] | [0xfe80..=0xfebf, ..] | [0xff00..=0xffff, ..] | [0xfd00, 0xec2, ..] => Scope::Forbidden,
        // Protocol assignments, Teredo among them, and documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => Scope::Private,
        [0x2000..=0x3fff, ..] => Scope::Public,
        _ => Scope::Private,
    }
}
